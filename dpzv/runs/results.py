"""What a run, a fine-tuning and a check report, as types. docs/formats.md describes each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from dpzv import storage
from dpzv.errors import InputError
from dpzv.record import Record

# By the metric's name. It is empty without rows, and a figure that they leave undefined is None.
Metrics = dict[str, float | None]
Part = Literal["validation", "test"]
Protocol = Literal["open", "sealed"]


class Document(Record):
    """JSON that users keep. A field with a default is a key that may be absent.

    Such a key is written only if it was given, and unknown keys are kept, so a file that is
    loaded and dumped stays as it was.
    """

    model_config = ConfigDict(extra="allow", populate_by_name=True, defer_build=True)

    @classmethod
    def of(cls, record: BaseModel) -> Self:
        """From a record that has the same keys, such as the trainer's own task or event."""
        return cls.model_validate(record.model_dump(by_alias=True))

    @classmethod
    def parse(cls, fields: Mapping[str, Any], source: Path) -> Self:
        """`fields` were read from the file `source`, which an error names."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(
                f"{source} is damaged, or was not written by dpzv: {key!r}: {first['msg']}"
            ) from error

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(storage.read_json(path), path)

    def as_dict(self) -> dict[str, Any]:
        """The plain form that is stored, and that the API returns."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Rows(Document):
    train: int
    validation: int
    test: int
    unlabelled: int = 0

    @property
    def total(self) -> int:
        return self.train + self.validation + self.test


class Event(Document):
    """`count` Gaussian releases that one row takes part in, each with probability `rate`."""

    name: str
    noise_multiplier: float
    count: int
    rate: float


class Noise(Document):
    clip: float | None
    multiplier: float


class Learns(Document):
    """What each side learns, in plain words."""

    server: str
    clients: str


class Disclosure(Document):
    """What ε means for the parties of a vertical run."""

    holds_against: str | None = None
    guess_chance: float | None = None  # the best chance of guessing one coin-flip label
    learns: Learns | None = None


class Privacy(Disclosure):
    epsilon: float | None  # None: no guarantee holds
    epsilon_claimed: float | None
    delta: float
    neighbours: Literal["replace-one", "add-or-remove"]
    protects: str
    private: bool
    not_private_because: str | None
    events: list[Event]
    label_epsilon: float | None = None
    statement: list[str]


class Party(Document):
    """One process. A client that was lost, or that adds upload noise, reports less about it."""

    pid: int | None
    device: str | None
    peak_memory_bytes: int | None
    peak_cuda_bytes: int | None
    steps: int
    steps_skipped: int
    bytes_sent: int
    bytes_received: int


# Vertical training


class Task(Document):
    classes: list[str]  # none in a regression
    label_range: tuple[float, float] | None
    class_weights: list[float] | None


class Schedule(Document):
    rows: int
    batches: int
    steps: int
    seed: int


class OpenPlan(Document):
    schedule: Schedule
    replies: Noise
    head: Noise
    head_steps: int
    head_rate: float
    label_epsilon: float | None
    delta: float
    directions: int
    rate: float
    shared_directions: bool = False


class Sealed(Document):
    """For each row, a client sends `rounds` × `scores` numbers of `bits` bits."""

    labels: Literal["encrypted", "randomised"]
    rounds: int
    scores: int
    bits: int


class Staleness(Document):
    bound: int | float | None
    max: int
    mean: float
    counts: dict[str, int]


class VerticalParty(Party):
    upload_epsilon: float | None = None
    upload_delta: float | None = None
    evaluation_bytes_sent: int
    evaluation_bytes_received: int
    setup_bytes_sent: int
    setup_bytes_received: int
    step_bytes_sent: int = 0
    step_bytes_received: int = 0
    rows: int
    rows_lost: int
    # Only a client has these.
    lost: bool = False
    width: int | None = None
    uploads_reveal_columns: bool = False
    disclosed_bits_per_row: int | None = None  # None: its uploads are in the clear


class Rival(Document):
    """A simpler model's metrics, and the refit head's gain over it with a 95% interval."""

    gain: float | None
    low: float | None
    high: float | None

    @property
    def metrics(self) -> Metrics:
        return self.model_extra or {}


class Comparison(Document):
    metric: str
    server_alone: Rival | None
    server_alone_rows: int | None = None  # that it was fitted on, matched or not
    guess: Rival


class CalibrationBin(Document):
    predicted: float
    observed: float
    rows: int


class Curve(Document):
    """At most 60 points, from the highest threshold to the lowest."""

    x: list[float]
    y: list[float]


class Decile(Document):
    """A tenth of the rows, from the highest scores down. Tied rows are shared out evenly."""

    decile: int
    lowest_score: float
    rows: float
    positives: float
    rate: float
    lift: float  # `rate` over that of all rows
    captured: float  # the share of all positives in this decile and those before it


class Discrimination(Document):
    """How a head's score separates two classes on `Result.scored_rows`."""

    roc: Curve  # the true positive rate (y) by the false positive rate (x)
    precision_recall: Curve  # precision (y) by recall (x)
    ks: float
    ks_score: float  # where the two classes' distributions are furthest apart
    positive_rate: float
    lift: list[Decile]


class Confusion(Document):
    """Numbers of rows, or sums of their weights."""

    true_positives: float
    false_positives: float
    false_negatives: float
    true_negatives: float
    precision: float | None
    recall: float | None


class Decision(Document):
    """The refit head predicts the class `positive` from the probability `threshold` on."""

    positive: str
    threshold: float
    rule: Literal["default", "probability", "precision", "recall"]
    target: float | None  # the precision or recall that was asked for
    met: bool | None  # whether the validation rows reach that target
    validation: Confusion | None
    test: Confusion | None


class Importance(Document):
    """A party's mean absolute contribution to the refit head's logit, and its share of all."""

    contribution: float
    share: float


class Split(Document):
    """`periods` has each part's first and last date, if it has rows and the split is by date."""

    by: Literal["random", "date"]
    column: str | None = None
    test_file: bool = False  # the test rows are those of `test_data`
    periods: dict[str, tuple[str, str]] = Field(default_factory=dict)


class Result(Document):
    """The keys that every `result.json` has. Scores without a suffix are the private model's."""

    format_version: int = storage.FORMAT_VERSION
    method: str
    train_seconds: float
    rows: Rows
    privacy: Privacy
    validation: Metrics
    validation_refit: Metrics
    test: Metrics
    test_refit: Metrics

    @property
    def scored_rows(self) -> Part:
        """Test rows, unless there are none."""
        return "test" if self.test else "validation"


class VerticalResult(Result):
    protocol: Protocol = "open"
    method_reason: str | None
    task: Task
    sealed: Sealed | None = None
    plan: Annotated[OpenPlan | dict[str, JsonValue], Field(union_mode="left_to_right")]
    staleness: Staleness | None
    parties: dict[str, VerticalParty]
    refit_seconds: float
    comparison: Comparison | None
    calibration: dict[str, list[CalibrationBin]] | None  # by head: "private" and "refit"
    notices: list[str]
    discrimination: dict[str, Discrimination] | None = None  # by head, for two classes
    decision: Decision | None = None  # for two classes
    importance: dict[str, Importance] | None = None  # by party; the server's if it has columns
    split: Split | None = None
    weight_column: str | None = None  # then every metric is weighted
    versions: dict[str, str] | None = None  # of Python, dpzv and its main libraries at the server

    def heads(self, part: Part) -> dict[str, Metrics]:
        if part == "test":
            return {"private": self.test, "refit": self.test_refit}
        return {"private": self.validation, "refit": self.validation_refit}


class ColumnImportance(Document):
    """How far a client's outputs move when a column takes another row's value."""

    name: str
    change: float
    share: float


class OwnImportance(Document):
    """A client's `importance.json`, from its own model and training rows. The largest is first."""

    outputs: Literal["logits", "embeddings"]
    rows: int
    columns: list[ColumnImportance]


# Fine-tuning


class LanguageTask(Document):
    kind: str
    classes: list[str]  # none in next-token training
    template: str | None
    label_words: dict[str, str] | None
    label_tokens: list[int] | None
    max_tokens: int


class ModelCard(Document):
    """How to use a tuned model, and its guarantee. It may be published with the weights."""

    method: str
    task: LanguageTask
    privacy: Privacy


class TunedModel(Document):
    name: str
    tune: str
    precision: str
    weights: int
    tuned_weights: int
    folder: str | None
    checksums: dict[str, str] | None = None  # each saved file's SHA-256, by its name


class FinetunePlan(Document):
    rows: int
    batch_size: int
    steps: int
    sampling: Literal["poisson", "shuffle"]
    seed: int
    noise: Noise
    delta: float
    directions: int
    adaptive: bool
    constant: bool
    rate: float
    last_clip: float | None
    last_layer: dict[str, float] | None = None  # its share, directions and rate


class ClipExcess(Document):
    """The rows' true norms after clipping without the cross terms, in clip norms."""

    rows: int
    share_beyond: float
    mean: float
    largest: float


class FinetuneResult(Result):
    kind: Literal["finetune"]
    task: LanguageTask
    model: TunedModel
    plan: FinetunePlan
    validation_untrained: Metrics
    test_untrained: Metrics
    parties: dict[str, Party]
    clip_excess: ClipExcess | None = None


def read_result(path: Path) -> VerticalResult | FinetuneResult:
    """A `result.json` of either kind."""
    fields = storage.read_json(path)
    if fields.get("kind") == "finetune":
        return FinetuneResult.parse(fields, path)
    return VerticalResult.parse(fields, path)


# Checking


class Column(Document):
    name: str
    type: str
    features: int
    stated: bool  # in the config, and not inferred
    dropped_because: str | None


class PartyFindings(Document):
    rows: int
    # Only the party itself sees these.
    columns: list[Column] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list)
    # Only a client has these, once the plan is agreed.
    width: int | None = None
    columns_used: int | None = None
    measurements: int | None = None  # of one row, in all its uploads in the clear
    uploads_reveal_columns: bool = False
    disclosed_bits_per_row: int | None = None


class PlanFindings(Document):
    """A protocol's other keys are kept as they come."""

    epsilon: float | None
    delta: float
    events: list[Event]
    schedule: Schedule | None = None  # this and `head_steps` are the open protocol's
    head_steps: int | None = None


class Findings(Document):
    """A party that checks alone has `parties` only. A client lacks `statement` and `task`."""

    protocol: Protocol = "open"
    method: str | None = None
    rows: Rows | None = None
    plan: PlanFindings | None = None
    sealed: Sealed | None = None
    privacy: Disclosure | None = None
    parties: dict[str, PartyFindings]
    statement: list[str] = Field(default_factory=list)
    task: Task | None = None
