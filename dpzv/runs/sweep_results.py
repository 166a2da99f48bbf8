"""`sweep.json`, as types. A cell is one combination of settings, run once for each seed."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from dpzv import storage
from dpzv.runs.results import Document

Number = int | float  # a count stays a whole number in the file
Figures = dict[str, Number | None]  # by name, such as "test_refit_auc" or "bytes_up"
Family = Literal["vertical", "finetune"]

LOWER_IS_BETTER = ("rmse", "mae", "log_loss", "perplexity", "calibration_error")


class Spread(Document):
    mean: float
    std: float | None
    min: Number
    max: Number
    count: int

    @classmethod
    def over(cls, values: Sequence[Number]) -> Self:
        return cls(
            mean=float(statistics.mean(values)),
            std=statistics.stdev(values) if len(values) > 1 else None,
            min=min(values),
            max=max(values),
            count=len(values),
        )


class Counts(Document):
    finished: int
    failed: int
    pending: int


class Facts(Document):
    """What a cell shares with its runs. Without a valid config, none of it is known."""

    method: str | None
    dataset: str | None
    model: str | None = None
    epsilon_asked: Number | Literal["inf"] | None
    protects: str | None  # this and `metric` are known once a run has finished
    holds_against: str | None = None  # only under sealed training, where it varies
    metric: str | None
    shared_process: bool | None

    @property
    def target_epsilon(self) -> float:
        """`epsilon_asked` as a number."""
        return math.nan if self.epsilon_asked is None else float(self.epsilon_asked)


class SweepRun(Facts):
    name: str
    cell: str
    folder: str
    seed: Any  # as the spec gave it, even if that is no number
    status: Literal["finished", "failed", "pending"]
    error: str | None
    verdict: str | None = None  # of its audit
    figures: Figures


class Cell(Facts):
    name: str
    settings: dict[str, Any]  # its value of every key that any grid sets
    stated: list[str]  # the keys that its own grid sets
    seeds: list[Any]
    counts: Counts
    overclaims: bool  # a run is less private than `epsilon_asked`
    figures: dict[str, Spread]

    def mean(self, figure: str) -> float | None:
        return self.figures[figure].mean if figure in self.figures else None


class Selection(Document):
    per: list[str]  # the keys whose values each get a winner
    head: Literal["private", "refit"]


class Winner(Document):
    problem: dict[str, Any] = Field(alias="for")  # its values of `Selection.per`
    cell: str | None
    metric: str
    candidates: int
    barred: int
    reason: str | None  # why there is no `cell`


class Composed(Document):
    runs: int
    epsilon: float
    delta: float


class Spent(Document):
    """All runs that have begun, by basic composition. None: no such sum holds."""

    runs: int
    runs_not_private: int
    epsilon: float | None
    delta: float | None
    epsilon_of_private_runs: float | None
    delta_of_private_runs: float | None
    by_neighbours: dict[str, Composed]
    statement: list[str]


# A sweep of audits


class Refutation(Document):
    run: str
    epsilon_claimed: float
    epsilon_lower_bound: float
    confidence: float


class Coefficient(Document):
    estimate: float
    standard_error: float


class Regression(Document):
    reason: str | None  # why there is none; the other keys are then absent
    coefficients: dict[str, Coefficient] = Field(default_factory=dict)
    r2: float = math.nan
    degrees_of_freedom: int = 0


class Correlation(Document):
    reason: str | None  # why there is none; the other keys are then absent
    spearman: float = math.nan
    p_value: float = math.nan


class Measure(Document):
    """One measure of memorisation, over the runs of one guarantee."""

    spread: Spread
    std_between_cells: float | None
    std_between_seeds: float | None
    all_zero: bool
    regression: Regression | None  # None, like `correlation`, if it is the same in every run
    correlation: Correlation | None
    untrained: float | None
    held_out: float | None


class Recommendation(Document):
    cell: str
    basis: Literal["ratios", "lift", "utility"]
    metric: str
    best: str
    gain: float
    tolerance: float
    limit: float
    candidates: list[str]


class Control(Document):
    """A cell without privacy, and the measures on which it shows memorisation."""

    cell: str
    memorises: list[str]


class Variance(Document):
    """How memorisation varies among cells of one data set, model, method and guarantee."""

    epsilon: Number
    cells: list[str]
    runs: int
    other_keys: list[str]  # they vary too, and the regression leaves them out
    all_zero: bool
    measures: dict[str, Measure]
    recommendation: Recommendation | None
    controls: list[Control]


class Sweep(Document):
    format_version: int = storage.FORMAT_VERSION
    name: str
    kind: Family = "vertical"
    audited: bool = False
    base: dict[str, str]  # what all runs share, as text
    keys: list[str]  # those that a grid sets
    counts: Counts
    cells: list[Cell]
    selection: Selection
    winners: list[Winner]
    runs: list[SweepRun]
    spent: Spent
    # Only a sweep of audits has these.
    refuted: list[Refutation] = Field(default_factory=list)
    variance: list[Variance] = Field(default_factory=list)
    caveat: str = ""
