"""A vertical audit's measurements in a few sentences, for the terminal and the page alike."""

import math

from dpzv.report.cells import MISSING
from dpzv.report.wording import METRICS, Tree, counted, score

RECEIVED = ("sign", "size")


def findings(audit: Tree) -> list[str]:
    lines = [f"{part}: not measured, since {why}." for part, why in audit["skipped"].items()]
    labels, features = audit["labels"], audit["features"]
    untried = features["notes"] if features else []
    return label_findings(labels) + feature_findings(features) + untried + lines


def label_findings(labels: Tree | None) -> list[str]:
    runs = [run for run in labels["runs"] if not run["skipped"]] if labels else []
    if not labels or not runs:
        return []
    metric = labels["metric"]

    def by_epsilon(method: str) -> str:
        own = [run for run in runs if run["method"] == method]
        scores = [
            f"{score(best(r, *RECEIVED), metric)} at {epsilon_name(r['epsilon'])}" for r in own
        ]
        control = max((best(run, "noise") or 0.0) for run in own)
        return f"{', '.join(scores)} (from noise in their place: up to {score(control, metric)})"

    replying = dict.fromkeys(run["method"] for run in runs if best(run, *RECEIVED) is not None)
    return [
        f"labels: a client that knows {counted(labels['known'], 'label')} infers the rest with "
        f"{METRICS[metric]} up to {score(best(runs[0], 'features'), metric)} from its own features "
        f"(a blind guess: {score(best(runs[0], 'guess'), metric)})",
        *(f"labels, from the replies of {method}: {by_epsilon(method)}" for method in replying),
    ]


def feature_findings(features: Tree | None) -> list[str]:
    runs = [run for run in features["runs"] if not run["skipped"]] if features else []
    if not features or not runs:
        return []
    own = next((run for run in runs if run["as_configured"]), runs[0])
    # The same K and width, under the other choices of upload noise.
    alike = [r for r in runs if (r["directions"], r["width"]) == (own["directions"], own["width"])]
    shares = ", ".join(f"{share(best(run, 'r2'))} {noise_name(run)}" for run in alike)
    return [
        f"features: a server that knows {counted(features['known'], 'row')} rebuilds this much of "
        f"a client's features at {setting_name(own)}: {shares}"
    ]


def best(run: Tree, *views: str) -> float | None:
    """The highest score of any client, from any of `views`."""
    scores = (client[view] for client in run["clients"].values() for view in views)
    return max((value for value in scores if value is not None), default=None)


def share(r2: float | None) -> str:
    """Rounded down, so that 100% means all of it."""
    return MISSING if r2 is None else f"{math.floor(1000 * max(r2, 0) + 0.1) / 10:.1f}%"


def epsilon_name(epsilon: float | None) -> str:
    return "ε = inf" if epsilon is None else f"ε = {epsilon:g}"


def noise_name(run: Tree) -> str:
    noise = run["upload_epsilon"]
    return "without upload noise" if noise is None else f"at upload ε = {noise:g}"


def setting_name(run: Tree) -> str:
    widths = sorted({client["width"] for client in run.get("clients", {}).values()})
    width = f"width {'/'.join(map(str, widths or [run['width'] or 'as configured']))}"
    return width if run["directions"] is None else f"K = {run['directions']}, {width}"
