"""The page of a vertical config's audit."""

from pathlib import Path

from dpzv.report import audit_plots, markup
from dpzv.report.audit_findings import (
    RECEIVED,
    epsilon_name,
    feature_findings,
    noise_name,
    setting_name,
    share,
)
from dpzv.report.audit_verdict import verdict_section
from dpzv.report.markup import Html, note, section, tag
from dpzv.report.wording import METRICS, Tree, counted, score

_GAMES = {
    "replies": "Replies: the auditor plays all the clients. It knows its batches, every other row "
    "and the private head, chooses what it uploads, and sees only the server's replies.",
    "head": "Head: in a run of its own, the auditor chooses the canaries' embeddings before each "
    "of the private head's steps, and sees that step's noisy update but not its secret sample.",
}
_VIEWS = {
    "features": "Own features",
    "sign": "Replies' sign",
    "size": "Replies' size",
    "noise": "Either, with noise for replies",
    "encoder": "Trained encoder",
    "encoder_unseen": "Encoder, on rows never trained on",
}
_MOST_COLUMNS = 40


def audit_page(audit: Tree, folder: Path) -> Html:
    skipped = [f"{part}: {why}." for part, why in audit["skipped"].items()]
    return markup.document(
        "audit",
        audit["config"],
        f"Method {audit['method']}, with {counted(audit['clients'], 'client')} and "
        f"{audit['rows']:,} training rows in batches of {audit['batch_size']:,}.",
        [
            verdict_section(audit, _bound_notes(audit)),
            _labels(audit["labels"], audit["lifetime_budget"]),
            _features(audit["features"]),
            section("Not measured", markup.points(skipped)),
        ],
    )


def _bound_notes(audit: Tree) -> list[str]:
    lines = [_GAMES[name] for name in audit["bounds"]]
    if lines:
        lines.append("These runs use the real server and this config's plan, but no real label.")
    if audit["not_private_because"]:
        lines.append(f"A run of this config is not private: {audit['not_private_because']}.")
    elif audit["accounting"] == "paper":
        true = audit["epsilon_accounted"]
        lines.append(f"The claim is the published formula's. Our accountant gives ε = {true:.4g}.")
    return lines


def _labels(labels: Tree | None, charged: bool) -> Html:
    if labels is None:
        return Html()
    metric, runs = labels["metric"], [run for run in labels["runs"] if not run["skipped"]]
    rows = [
        [
            name,
            run["method"],
            _epsilon(run),
            *(score(run["clients"][name][v], metric) for v in _VIEWS),
        ]
        for name in (runs[0]["clients"] if runs else ())
        for run in runs
    ]
    notes = [
        "Each figure is the best of a few simple models, averaged over three draws of the known "
        "labels. A cleverer client may do better.",
        "A reply of a few sums, as in dpzv, is traced to a row through the client's own uploads, "
        "which carry its own features. So the replies have told something only as far as they "
        "score higher than pure noise does in their place.",
        "An encoder is meant to learn how features relate to labels, and no ε forbids that. It has "
        "learnt about single rows only as far as it scores higher than on rows never trained on.",
        *(
            f"{run['method']} at {epsilon_name(run['epsilon'])} was not run: {run['skipped']}"
            for run in labels["runs"]
            if run["skipped"]
        ),
        f"The runs used the real labels of {labels['rows']:,} training rows, and kept no model. "
        + ("Each was charged to the lifetime budget." if charged else "No lifetime budget is set."),
    ]
    if epochs := sorted({f"{run['epochs']:g}" for run in runs if run["shortened"]}):
        notes.append(
            f"To save time, runs were cut to an epoch count of {' or '.join(epochs)}, with the "
            "noise set for that length. Raise audit.most_replies for whole runs."
        )
    return section(
        "What does a client learn about the labels?",
        tag(
            "p",
            f"A client follows the protocol, and knows the labels of {labels['known']:,} rows. It "
            "tries to infer the others from its own features, which it has without any training; "
            "from the sign and the size of what it receives for each row; and from its trained "
            f"encoder. The figures are its {METRICS[metric]}, so lower is more private. The plots "
            "show the client that does best.",
        ),
        markup.panels(
            [
                audit_plots.label_plot("From the replies", runs, RECEIVED, metric),
                audit_plots.label_plot("From the trained encoder", runs, ["encoder"], metric),
            ]
        ),
        markup.table(["Client", "Method", "ε", *_VIEWS.values()], rows, 3),
        *map(note, notes),
    )


def _epsilon(run: Tree) -> str:
    asked, true = run["epsilon"], run["epsilon_accounted"]
    if asked is None:
        return "inf"
    if true is None:
        return f"{asked:g} (does not hold)"
    return f"{asked:g}" if true <= 1.01 * asked else f"{asked:g} (truly {true:.3g})"


def _features(features: Tree | None) -> Html:
    if features is None:
        return Html()
    runs = [run for run in features["runs"] if not run["skipped"]]
    names = list(runs[0]["clients"]) if runs else []
    rows = [
        [
            setting_name(run) + " (this config)" * run["as_configured"],
            "none" if run["upload_epsilon"] is None else epsilon_name(run["upload_epsilon"]),
            f"{max(client['measurements'] for client in run['clients'].values()):,}",
            *(share(run["clients"][name]["r2"]) for name in names),
        ]
        for run in runs
    ]
    notes = [
        f"Each run trains on {features['rows']:,} rows in batches of {features['batch_size']:,}, "
        "with made-up labels. The server joins the uploads by least squares, and the best of a few "
        "models is shown. With more rows, or a cleverer server, more may be rebuilt.",
        *features["notes"],
        *(
            f"{setting_name(run)} {noise_name(run)} was not run: {run['skipped']}"
            for run in features["runs"]
            if run["skipped"]
        ),
    ]
    pictures = Html()
    if features["originals"]:
        pictures = markup.picture(audit_plots.gallery(features), "True and rebuilt images")
        notes.append("The pictures are of real rows: treat this page as you treat the images.")
    return section(
        "What can the server rebuild?",
        tag(
            "p",
            "The ε above does not cover this: the server sees what clients upload. Here it knows "
            f"the features of {features['known']:,} rows, and rebuilds the others from the "
            "uploads. The figures are the share of the features' variance that it recovers: 0% is "
            "no better than the average row, and 100% is exact. K is the number of directions.",
        ),
        *(
            tag("p", f"In short, {line.partition(': ')[2]}.", css="finding")
            for line in feature_findings(features)
        ),
        markup.table(["Setting", "Upload noise", "Numbers sent a row", *names], rows, 2),
        pictures,
        _columns(runs),
        *map(note, notes),
    )


def _columns(runs: list[Tree]) -> Html:
    """The worst exposed columns of tables, under the config as it stands."""
    columns = [
        (r2, name, column)
        for run in runs
        for name, client in run["clients"].items()
        for column, r2 in client["columns"].items()
        if run["as_configured"] and r2 is not None
    ]
    worst = sorted(columns, key=lambda entry: -entry[0])[:_MOST_COLUMNS]
    title = "Rebuilt under this config, by column"
    if len(worst) < len(columns):
        title += f": the top {len(worst)} of {len(columns):,}"
    return markup.bars(title, [(f"{name}: {column}", r2, share(r2)) for r2, name, column in worst])
