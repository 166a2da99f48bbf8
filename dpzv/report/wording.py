"""Names, numbers and sentences as plain text, for the terminal and the pages alike."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dpzv.errors import InputError
from dpzv.text import figure, quote, size

if TYPE_CHECKING:  # `dpzv --help` imports this, and does not wait for pydantic
    from dpzv.runs.audit_results import Bound
    from dpzv.runs.results import Disclosure, Event, Metrics, Rival, Rows, Sealed, VerticalResult

MISSING = "n/a"
UNITS = ("text", "bytes", "seconds", "ratio", "fraction", "count")
HEAD_TITLES = {"private": "Private head", "refit": "Refit head (not private)"}
METRICS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "perplexity": "perplexity",
    "calibration_error": "calibration error",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    left: int = 1  # how many columns, from the first, hold text


class Bars(NamedTuple):
    title: str
    entries: Sequence[tuple[str, float | None, str]]  # a label, a length and its text
    full: float | None = None  # the length that fills a bar, if not the longest

    @property
    def longest(self) -> float:
        return self.full or max((length or 0 for _, length, _ in self.entries), default=0)


def score(value: float | None, metric: str) -> str:
    return f"{value:.1%}" if metric == "accuracy" and value is not None else figure(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves "AUC" as it is."""
    return text[:1].upper() + text[1:]


def split_sizes(rows: "Rows") -> str:
    return f"{rows.train:,} training, {rows.validation:,} validation and {rows.test:,} test rows"


def metrics_table(title: str, models: Mapping[str, "Metrics"]) -> Table:
    """A row for each model that has scores."""
    metrics = [metric for metric in METRICS if any(metric in each for each in models.values())]
    rows = [
        [name, *(score(scores.get(metric), metric) for metric in metrics)]
        for name, scores in models.items()
        if scores
    ]
    return Table([title, *(METRICS[metric] for metric in metrics)], rows)


def events_table(events: Sequence["Event"]) -> Table:
    return Table(
        ["release", "noise multiplier", "count per row", "sampling rate"],
        [[e.name, f"{e.noise_multiplier:.5g}", f"{e.count:,}", f"{e.rate:.4g}"] for e in events],
    )


def percent(confidence: float) -> str:
    return f"{100 * confidence:.6g}%"


def bounds_table(bounds: Mapping[str, "Bound"]) -> Table:
    header = ["Audit of", "Canaries", "Guesses", "Right", "Confidence", "ε is at least", "Ceiling"]
    rows = [
        [
            name,
            f"{bound.canaries:,}",
            f"{bound.guesses:,}",
            f"{bound.correct:,} ({bound.correct / bound.guesses:.1%})",
            percent(bound.confidence),
            f"{bound.epsilon:.3f}",
            f"{bound.ceiling:.2f}",
        ]
        for name, bound in bounds.items()
    ]
    return Table(header, rows)


def rivals(result: "VerticalResult") -> dict[str, "Rival"]:
    """What the server could do without its clients, by name."""
    if result.comparison is None:
        return {}
    alone, guess = result.comparison.server_alone, result.comparison.guess
    named = {"majority guess" if result.task.classes else "mean guess": guess}
    return named if alone is None else {"server alone": alone} | named


def verdict(rival: "Rival") -> str:
    if rival.low is None or rival.high is None:
        return "undefined on these rows"
    return "better" if rival.low > 0 else "worse" if rival.high < 0 else "no clear gain"


def main_gain(result: "VerticalResult") -> str | None:
    """The refit head's, over the best that the server could do without its clients."""
    name, rival = next(iter(rivals(result).items()), ("", None))
    if result.comparison is None or rival is None or rival.low is None:
        return None
    return (
        f"Refit head against the {name}: {METRICS[result.comparison.metric]} gain "
        f"{rival.gain:+.4f} (95% interval {rival.low:+.4f} to {rival.high:+.4f}): {verdict(rival)}."
    )


def share(value: float | None) -> str:
    return format_cell(value, "fraction")


def at_threshold(result: "VerticalResult") -> str | None:
    decision = result.decision
    if decision is None or (confusion := decision.test or decision.validation) is None:
        return None
    return (
        f"It predicts {quote(decision.positive)} from a probability of {decision.threshold:.3g} "
        f"on: precision {share(confusion.precision)}, recall {share(confusion.recall)}."
    )


def chance(share: float) -> str:
    """Near its ends, whole percents would read as a pure guess or as certainty."""
    return f"{share:.0%}" if 0.525 <= share <= 0.99 else f"{share:.1%}"


def epsilon_meaning(disclosure: "Disclosure") -> list[str]:
    """The sentences that stand beside an ε that holds."""
    lines = []
    if disclosure.holds_against:
        lines.append(f"ε holds against {disclosure.holds_against}.")
    if disclosure.guess_chance is not None:
        best = chance(disclosure.guess_chance)
        lines.append(f"The best chance of guessing one coin-flip label is {best}.")
    return lines


def what_is_learnt(disclosure: "Disclosure | None") -> dict[str, str]:
    """By side."""
    if disclosure is None or (learns := disclosure.learns) is None:
        return {}
    return {"What the server learns": learns.server, "What the clients learn": learns.clients}


def sealed_terms(sealed: "Sealed") -> str:
    factors = (sealed.rounds, "round"), (sealed.scores, "score"), (sealed.bits, "bit")
    product = " × ".join(counted(*factor) for factor in factors)
    return f"Sealed training, with {sealed.labels} labels. For each row, a client sends {product}."


def format_cell(value: object, unit: str) -> str:
    """Text stands as it is under any unit, so that a column of numbers can say "never"."""
    if unit not in UNITS:
        raise InputError(f"{unit!r} is not a unit. The units are {', '.join(UNITS)}.")
    if value is None:
        return MISSING
    if unit == "text" or isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else str(value)
    if value < 0:
        return "-" + format_cell(-value, unit)
    match unit:
        case "bytes":
            return size(value)
        case "seconds":
            return _duration(value)
        case "ratio":
            return f"{_three_digits(value)}×"
        case "fraction":
            return f"{value:.1%}"
    return f"{value:,.0f}" if value == round(value) else _three_digits(value)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _duration(seconds: float) -> str:
    for name, scale, least in ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3):
        if seconds >= least:
            return f"{_three_digits(seconds / scale)} {name}"
    return f"{_three_digits(seconds * 1e6)} µs" if seconds else "0 s"
