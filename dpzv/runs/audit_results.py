"""`audit.json`, as types. docs/experiments.md says how each figure is measured."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from dpzv import storage
from dpzv.runs.results import Document, Event, Sealed

Verdict = Literal["exceeded", "not exceeded", "no claim", "not tested"]


class Bound(Document):
    """With probability `confidence`, the audited run's ε at `delta` is at least `epsilon`."""

    canaries: int
    guesses: int
    correct: int
    confidence: float
    delta: float
    epsilon: float
    ceiling: float  # what `epsilon` would be had every guess been right


class Audit(Document):
    """The keys that every `audit.json` has: the claim, the bound, and what follows from them."""

    format_version: int = storage.FORMAT_VERSION
    kind: Literal["vertical", "finetune"]
    epsilon_claimed: float | None
    epsilon_lower_bound: float | None
    delta: float
    confidence: float
    verdict: Verdict
    statement: list[str]
    caveat: str
    bounds: dict[str, Bound]  # by what they audit
    summary: list[str]  # the terminal's lines
    complete: bool = True
    figures: Mapping[str, int | float | None] = Field(
        default_factory=dict
    )  # for a sweep to compare


# Label leakage: what a client infers about labels


class LabelScores(Document):
    """One client's score at inferring labels from each of its views. None: it has no such view."""

    guess: float | None  # from nothing
    features: float | None  # its own, before training
    sign: float | None  # this and `size` are of the replies
    size: float | None
    noise: float | None  # the same attack, with noise in place of the replies
    encoder: float | None
    encoder_unseen: float | None  # on rows that were never trained on


class LabelRun(Document):
    method: str
    epsilon: float | None  # None: inf
    skipped: str | None  # why it was not run; the keys below are then absent
    epsilon_accounted: float | None = None
    epochs: float = 0
    shortened: bool = False
    clients: dict[str, LabelScores] = Field(default_factory=dict)

    def best(self, *views: str) -> float | None:
        """The highest score of any client, from any of `views`."""
        scores = (getattr(client, view) for client in self.clients.values() for view in views)
        return max((score for score in scores if score is not None), default=None)


class LabelLeakage(Document):
    metric: str
    rows: int
    known: int
    runs: list[LabelRun]


# Reconstruction: what the server rebuilds of a client's features


class Picture(Document):
    shape: list[int]  # [images, side, side, channels]
    pixels: str  # bytes, in base64


class Reconstruction(Document):
    """R² of one client's features, as a whole and by column."""

    width: int
    measurements: int  # of one row, in all its uploads
    r2: float | None
    columns: dict[str, float | None]


class FeatureRun(Document):
    directions: int | None  # None: the method uploads no differences
    width: int | None  # None: the config's own
    upload_epsilon: float | None
    as_configured: bool
    skipped: str | None  # why it was not run; the keys below are then absent
    picture: Picture | None = None
    clients: dict[str, Reconstruction] = Field(default_factory=dict)

    @property
    def best_r2(self) -> float | None:
        return max((c.r2 for c in self.clients.values() if c.r2 is not None), default=None)


class FeatureLeakage(Document):
    rows: int
    batch_size: int
    known: int
    notes: list[str]
    originals: Picture | None
    runs: list[FeatureRun]


# Disclosure: what a sealed client's scores tell of its columns


class ColumnR2(Document):
    """How well the server predicts a column: from what it holds, and with a protocol's uploads."""

    alone: float
    sealed: float
    open: float | None


class Gain(Document):
    """In R², over what the server's own columns and labels give."""

    mean: float
    worst: float
    worst_column: str


class ColumnAttack(Document):
    client: str
    known: int
    sealed: Gain | None  # None: every column is constant
    open: Gain | None
    columns: dict[str, ColumnR2]


class ColumnDisclosure(Document):
    rows: int
    bits_per_row: int
    open_method: str | None
    open_skipped: str | None  # why there is no open run to compare with
    attacks: list[ColumnAttack]


class VerticalAudit(Audit):
    config: str
    method: str
    accounting: str
    epsilon_accounted: float | None
    not_private_because: str | None
    rows: int
    batch_size: int
    clients: int
    events: list[Event]
    lifetime_budget: bool
    labels: LabelLeakage | None
    features: FeatureLeakage | None
    skipped: dict[str, str]  # by part: why
    # Only sealed training has these.
    sealed: Sealed | None = None
    holds_against: str | None = None
    disclosure: ColumnDisclosure | None = None


# One client alone, before it joins


class PartnerColumn(Document):
    """R² of one column. Only the trials that were made are present."""

    open: float | None = None  # from uploads in the clear
    steered: float | None = None  # from a score that the server has steered towards this column
    label_alone: float | None = None  # from the stand-in for the label
    honest: float | None = None  # from that, and a score that was trained on it


class PartnerAudit(Document):
    format_version: int = storage.FORMAT_VERSION
    kind: Literal["partner"]
    epsilon_claimed: None  # every audit has these two keys, but this one tests no ε
    epsilon_lower_bound: None
    party: str
    method: str
    rows: int
    known: int  # of those rows. The others are scored.
    stand_in: str | None
    sealed: Sealed | None = None
    cap: int | None = None  # on the bits a row, from this client's config
    upload_epsilon: float | None = None
    columns: dict[str, PartnerColumn]
