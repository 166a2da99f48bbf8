"""Every config key, with its type, range and default. None means "derive it".

The marks SHARED, OFFERED and FREE are explained in `marks.py`.
"""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dpzv.config import backbones
from dpzv.config.marks import FREE, OFFERED, SHARED, SHARED_IF_CHANGED
from dpzv.config.methods import METHODS, SEALED
from dpzv.data.catalogue import DATASETS, OWN, Images, Texts
from dpzv.data.partition import grid

SERVER = "server"
_ENCODERS = ("linear", "mlp", *backbones.BACKBONES)
# A backbone may be busy for hours with one pass over a client's rows.
_BACKBONE_TIMEOUT = 6 * 3600.0
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_CHOOSE_LABELS = """\
method "sealed" needs sealed.labels, which has no default because the choice rests on trust:
  "encrypted": clients get noisy sums of the labels, computed under encryption. It is the more \
accurate, but labels are private only against clients that follow the protocol. One that deviates \
can learn every label, undetected.
  "randomised": clients get each label once, under randomised response. Labels are private \
against any client, at some cost in accuracy for rare labels, many classes or a small epsilon."""


def check_client_names(names: Iterable[str]) -> None:
    """A name is also a folder's and a certificate's."""
    seen = {SERVER}
    for name in names:
        if not _NAME.fullmatch(name) or name.lower() in seen:
            raise ValueError(
                f"{name!r} cannot be a client's name. Use letters, digits, '-' and '_', and "
                "neither 'server' nor another client's name in any letter case"
            )
        seen.add(name.lower())


def _one_of(choices: Any) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return value

    return AfterValidator(check)


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {expected}")
        return value

    return AfterValidator(check)


def _rising(pair: list[float]) -> list[float]:
    if len(pair) != 2 or not pair[0] < pair[1] or not math.isfinite(pair[1] - pair[0]):
        raise ValueError("must be [low, high], both finite, with low below high")
    return pair


def _distinct(names: list[str]) -> list[str]:
    if len({name.strip().casefold() for name in names}) < max(len(names), 1):
        raise ValueError("must list at least one name, and each only once")
    return names


def _epsilon(value: float) -> float:
    if not (1e-3 <= value <= 100 or value == math.inf):
        raise ValueError("must be a positive number from 0.001 to 100, or inf for no privacy")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _id_columns(value: Any) -> str | list[str]:
    """One column is always its name alone, since stored settings are compared as written."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ValueError("must be a column's name, or a list of names")
    names = _distinct(list(value))
    return names if len(names) > 1 else names[0]


def _spelt_with_s(value: Any) -> Any:
    if value == "randomized":
        raise ValueError('is spelt "randomised", with an s')
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_probability(value: Any) -> Any:
    return {"probability": value} if isinstance(value, int | float) else value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Width = Annotated[int, Field(gt=0, le=65_536)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Epsilon = Annotated[float, AfterValidator(_epsilon)]
Delta = Annotated[float, Field(ge=1e-12, lt=0.5)]
Range = Annotated[list[float], AfterValidator(_rising)]
Names = Annotated[list[Annotated[str, BeforeValidator(_as_text)]], AfterValidator(_distinct)]
Device = Annotated[str, _matching(r"auto|cpu|cuda(:\d+)?", '"auto", "cpu" or "cuda:N"')]
Factory = Annotated[str, _matching(r".+:\w+", '"module:factory"')]
Encoder = Annotated[
    str, _matching("|".join([*_ENCODERS, r".+:\w+"]), f'{", ".join(_ENCODERS)} or "module:factory"')
]
BuiltInMethod = Annotated[str, _one_of(METHODS)]
Method = Annotated[
    str,
    _matching("|".join([*METHODS, r".+:\w+"]), f'one of {", ".join(METHODS)} or "module:Class"'),
]
Dataset = Annotated[str, _one_of(DATASETS)]
LabelChannel = Annotated[Literal["encrypted", "randomised"], BeforeValidator(_spelt_with_s)]
Name = Annotated[str, Field(min_length=1)]
Columns = Annotated[Names, BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Budget(Section):
    """The keys of `[privacy]` that fine-tuning has too."""

    epsilon: Annotated[Epsilon, SHARED, OFFERED] = 1.0
    delta: Annotated[Delta, SHARED, OFFERED] = 1e-5
    clip: Positive | None = None
    insecure_noise_seed: int | None = None
    ledger: Annotated[str | None, FREE] = None
    lifetime_epsilon: Positive | None = None
    lifetime_delta: Fraction | None = None

    @model_validator(mode="after")
    def _whole_lifetime(self) -> Self:
        if [self.ledger, self.lifetime_epsilon, self.lifetime_delta].count(None) in (1, 2):
            raise ValueError("set ledger, lifetime_epsilon and lifetime_delta together")
        return self


class Privacy(Budget):
    accounting: Annotated[Literal["strict", "paper"], SHARED, OFFERED] = "strict"
    head_share: Annotated[float, Field(ge=0.01, le=0.99)] | None = None


class Upload(Section):
    epsilon: Epsilon = math.inf
    delta: Delta = 1e-5
    clip: Positive = 1.0
    predictions: Annotated[int, Field(ge=0, le=1000)] = 1


class Sealed(Section):
    """The numbers are what the server asks for, and the most that a client will send."""

    labels: Annotated[LabelChannel | None, SHARED_IF_CHANGED, OFFERED] = None
    bits: Annotated[int, Field(ge=1, le=16)] | None = None
    rounds: Annotated[int, Field(ge=1, le=8)] | None = None
    scores: Annotated[int, Field(ge=1, le=64)] | None = None
    max_bits_per_row: Annotated[int, Field(ge=1, le=8192)] | None = None


class Backbone(Section):
    """The keys of a large encoder, in `[model]` and for one client."""

    pretrained: Annotated[Name | None, FREE] = None  # the weights' fingerprint is compared instead
    blocks: Count | None = None
    tune: Literal["full", "head", "top-k", "lora"] | None = None
    top_k: Count | None = None
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    max_tokens: Annotated[int, Field(ge=8, le=65_536)] | None = None
    image_size: Annotated[int, Field(ge=8, le=4096)] | None = None
    cache: Annotated[bool | None, FREE] = None


class Model(Backbone):
    embedding_dim: Annotated[Width | None, SHARED, OFFERED] = None
    init: Annotated[Literal["random", "pca"] | None, SHARED, OFFERED] = None
    encoder: Encoder = "linear"
    head: Factory | None = None
    features: Annotated[Literal["pixels", "wavelets"], SHARED, OFFERED] = "pixels"
    components: Annotated[Count | None, SHARED, OFFERED] = None
    cache_dir: Annotated[str | None, FREE] = None


class Train(Section):
    epochs: Annotated[float | None, Field(gt=0, le=1e6), SHARED, OFFERED] = None
    steps: Annotated[Count | None, SHARED, OFFERED] = None
    batch_size: Annotated[Count | None, SHARED, OFFERED] = None
    micro_batch: Annotated[Count | None, FREE] = None
    directions: Annotated[Width | None, SHARED, OFFERED] = None
    direction_shape: Annotated[Literal["shared", "unit", "dense"] | None, SHARED, OFFERED] = None
    smoothing: Annotated[float, Field(ge=1e-6, le=1), SHARED, OFFERED] = 1e-3
    rate: Annotated[Positive | None, SHARED, OFFERED] = None
    backbone_directions: Width | None = None
    backbone_rate: Positive | None = None
    optimizer: Literal["sgd", "adamw"] | None = None
    recompute: Annotated[bool | None, FREE] = None
    max_staleness: Annotated[float, Field(ge=0), FREE] = 8
    evaluations: Annotated[int, Field(ge=0, le=1000)] = 10
    codec: Annotated[Literal["fp32", "fp16", "int8", "int4", "int2"] | None, SHARED, OFFERED] = None

    @model_validator(mode="after")
    def _directions_fit(self) -> Self:
        if self.directions and (self.backbone_directions or 0) > self.directions:
            raise ValueError("backbone_directions are among the directions, and cannot be more")
        return self


class Head(Section):
    private: bool = True
    hidden: Annotated[int, Field(ge=0, le=65_536)] | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    clip: Positive | None = None
    rate: Positive | None = None
    self_training: bool = False


class Data(Section):
    dataset: Annotated[Dataset | None, SHARED] = None
    root: Annotated[str | None, FREE] = None
    hub: Name | None = None
    text: Annotated[Columns | None, SHARED] = None
    side: Annotated[int | None, Field(ge=2, le=1024), SHARED] = None
    cut: Annotated[Literal["strips", "patches"] | None, SHARED] = None
    rows: Annotated[int, Field(ge=30, lt=2**31)] | None = None
    clients: Annotated[int, Field(gt=0, le=1024)] | None = None
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    matching: Annotated[Literal["psi", "plain"] | None, FREE] = None


class Network(Section):
    transport: Annotated[Literal["grpc", "memory"], FREE] = "grpc"
    timeout: Annotated[float, Field(gt=0, le=1e6), FREE] = 600.0
    on_lost: Literal["stop", "continue"] = "stop"


class Serve(Section):
    """The last key is a client's, and the others are the server's."""

    deadline: Annotated[float, Field(gt=0, le=60), FREE] = 0.5
    max_rows: Annotated[int, Field(gt=0, le=4096), FREE] = 1000
    max_body_bytes: Annotated[int, Field(gt=0, le=2**26), FREE] = 2**20
    max_ids_per_day: Annotated[int | None, Field(ge=0, lt=2**63), FREE] = None


class Column(Section):
    """What the config states about a column. With a range or categories, nothing is fitted."""

    range: Range | None = None
    categories: Names | None = None
    type: Literal["number", "category"] | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if [self.range, self.categories, self.type].count(None) != 2:
            raise ValueError("state either range or categories, or else type")
        return self


class Party(Section):
    data: Annotated[str | None, FREE] = None
    test_data: Annotated[str | None, FREE] = None
    id: Annotated[str | list[str], BeforeValidator(_id_columns)] = "id"
    use: list[str] | None = None
    drop: list[str] = Field(default_factory=list)
    columns: dict[str, Column] = Field(default_factory=dict)
    header: list[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: str | None = None
    device: Annotated[Device | None, FREE] = None
    threads: Annotated[int | None, Field(gt=0, le=1024), FREE] = None
    transcript: Annotated[bool | None, FREE] = None

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else tuple(self.id)


class Threshold(Section):
    """The second class is predicted from this probability on, or from one that meets a target."""

    probability: Fraction | None = None
    precision: Annotated[float, Field(gt=0, le=1)] | None = None
    recall: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if [self.probability, self.precision, self.recall].count(None) != 2:
            raise ValueError("state one of probability, precision and recall")
        return self


class Server(Party):
    label: str | None = None
    classes: Names | None = None
    class_weights: dict[str, Positive] | None = None
    label_range: Range | None = None
    split_by: Name | None = None
    weight: Name | None = None
    threshold: Annotated[Threshold | None, BeforeValidator(_as_probability)] = None

    @model_validator(mode="after")
    def _one_task(self) -> Self:
        if self.label_range and (self.classes or self.class_weights):
            raise ValueError("label_range makes this a regression, which has no classes")
        if self.classes and len(self.classes) < 2:
            raise ValueError("classes must list at least two")
        return self


class Client(Party, Backbone):
    text: Columns | None = None
    image_shape: Annotated[list[Count], Field(min_length=3, max_length=3)] | None = None
    embedding_dim: Width | None = None
    encoder: Encoder | None = None
    delay: Annotated[float, Field(ge=0, le=3600), FREE] = 0.0


class Config(Section):
    method: Annotated[Method | None, SHARED, OFFERED] = None
    seed: Annotated[int, Field(ge=0, lt=2**63), SHARED, OFFERED] = 0
    device: Annotated[Device, FREE] = "auto"
    tensorboard: Annotated[bool | None, FREE] = None
    privacy: Privacy = Privacy()
    upload: Upload = Upload()
    sealed: Sealed = Sealed()
    model: Model = Model()
    train: Train = Train()
    head: Head = Head()
    data: Data = Data()
    network: Network = Network()
    serve: Serve = Serve()
    server: Server = Server()
    clients: dict[str, Client] = Field(default_factory=dict)

    @property
    def protocol(self) -> Literal["open", "sealed"]:
        return "sealed" if self.method == SEALED else "open"

    @property
    def client_names(self) -> tuple[str, ...]:
        """Sorted, so that the order of a config's sections changes nothing."""
        if self.data.dataset:
            count = self.data.clients or DATASETS[self.data.dataset].clients
            return tuple(f"client{number + 1}" for number in range(count))
        return tuple(sorted(self.clients))

    @property
    def why_not_private(self) -> str | None:
        if math.isinf(self.privacy.epsilon):
            return "privacy.epsilon is inf"
        if self.privacy.insecure_noise_seed is not None:
            return "privacy.insecure_noise_seed makes the noise predictable"
        if not self.head.private and self.method != "label-rr":
            return "head.private is false, so one label can move every reply"
        return None

    def matches_privately(self, local: bool) -> bool:
        """Private matching is the default wherever IDs mean something and parties are apart."""
        if self.data.matching:
            return self.data.matching == "psi"
        return not local and not self.data.dataset

    def client(self, name: str) -> Client:
        """A client's section, with what it leaves out taken from `model`."""
        section = self.clients.get(name, Client())
        keys = backbones.resolve(vars(section), vars(self.model), self.holds(name) == "text")
        width = section.embedding_dim or self.model.embedding_dim
        return section.model_copy(update=keys | {"embedding_dim": width})

    def holds(self, client: str) -> Literal["images", "text", "table"]:
        if self.data.dataset:
            return "text" if isinstance(DATASETS[self.data.dataset], Texts) else "images"
        section = self.clients.get(client, Client())
        return "images" if section.image_shape else "text" if section.text else "table"

    @property
    def has_backbone(self) -> bool:
        return any(self.client(name).encoder in backbones.BACKBONES for name in self.client_names)

    def section_name(self, party: str) -> str:
        return SERVER if party == SERVER else f"clients.{party}"

    def party(self, name: str) -> Party:
        return self.server if name == SERVER else self.client(name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_client_names(self.clients)
        if self.data.validation_fraction + self.data.test_fraction >= 1:
            raise ValueError("data.validation_fraction and data.test_fraction leave no rows")
        if self.method == "label-rr" and self.server.label_range:
            raise ValueError('method "label-rr" is for classification, but label_range is set')
        rule = self.server.threshold
        if rule and rule.probability is None and not self.data.validation_fraction:
            raise ValueError(
                "server.threshold has a target, which is met on validation rows, but "
                "data.validation_fraction is 0"
            )
        has_images = any(section.image_shape for section in self.clients.values())
        wavelets_unused = self.model.features != "pixels" and not has_images
        if self.data.dataset:
            self._check_dataset(self.data.dataset)
        elif not self.clients and not self.server.label:
            raise ValueError("name a data.dataset, or give [server] and [clients.NAME] sections")
        elif wavelets_unused or self.data.root or self.data.clients:
            raise ValueError("model.features, data.root and data.clients need a data.dataset")
        elif self.data.hub or self.data.text or self.data.side or self.data.cut:
            raise ValueError("data.hub, data.text, data.side and data.cut need a data.dataset")
        self._check_backbones()
        if self.protocol == "sealed":
            self._check_sealed()
        elif self.method is None:  # beside another method they serve a sweep over methods
            for key in self.sealed.model_dump(exclude_none=True):
                raise ValueError(f'sealed.{key} is set, so set method = "sealed" too')
        if self.has_backbone and "timeout" not in self.network.model_fields_set:
            network = self.network.model_copy(update={"timeout": _BACKBONE_TIMEOUT})
            return self.model_copy(update={"network": network})
        return self

    def _described_clients(self) -> list[str]:
        """A server's config names its partners, and need not say what they hold."""
        if self.data.dataset:
            return list(self.client_names)
        sections = self.clients.items()
        return sorted(name for name, own in sections if own.data or own.text or own.image_shape)

    def _check_sealed(self) -> None:
        if self.sealed.labels is None:
            raise ValueError(_CHOOSE_LABELS)
        if self.sealed.labels == "randomised" and (self.sealed.rounds or 1) > 1:
            raise ValueError(
                'sealed.labels = "randomised" releases each label once, so sealed.rounds must be 1'
            )
        for is_set, setting, reason in (
            (math.isfinite(self.upload.epsilon), "upload.epsilon", "scores are sent without noise"),
            (self.privacy.accounting != "strict", 'privacy.accounting = "paper"', "it has its own"),
            (not self.head.private, "head.private = false", "clients learn from that head"),
            (self.model.head is not None, "model.head", "it fits its own head on the scores"),
            (self.network.on_lost != "stop", 'network.on_lost = "continue"', "it needs all scores"),
        ):
            if is_set:
                raise ValueError(f'method "sealed" does not work with {setting}: {reason}')
        for name in self._described_clients():
            if (tune := self.client(name).tune) not in (None, "head"):
                raise ValueError(
                    f'method "sealed" uses a backbone\'s features as they are, but clients.{name} '
                    f'has tune = "{tune}". Set tune = "head"'
                )

    def _check_backbones(self) -> None:
        for name in self._described_clients():
            backbones.check(f"clients.{name}", vars(self.client(name)), self.holds(name))
        if self.has_backbone and self.model.features != "pixels":
            raise ValueError("model.features is for the linear, mlp and your own encoders")
        known = self.data.dataset or all(section.data for section in self.clients.values())
        for key in backbones.KEYS if known and self.client_names and not self.has_backbone else ():
            if getattr(self.model, key) is not None:
                raise ValueError(f"model.{key} {backbones.needs_backbone()}")

    def _check_dataset(self, name: str) -> None:
        dataset, names, data = DATASETS[name], self.client_names, self.data
        if self.server.split_by or self.server.weight:
            raise ValueError("server.split_by and server.weight need the server's own table")
        if data.root and data.hub:
            raise ValueError("set data.root or data.hub, not both")
        if name in OWN and not (data.root or data.hub):
            raise ValueError(f"data.dataset = {name!r} needs data.root or data.hub")
        if isinstance(dataset, Images):
            self._check_images(name, dataset)
        elif data.side or data.cut:
            raise ValueError(f"data.side and data.cut are for images, and {name} is text")
        for party, section in ({SERVER: self.server} | self.clients).items():
            own_table = section.data or section.test_data or section.columns
            if own_table or getattr(section, "text", None) or self.server.label_range:
                raise ValueError(f"data.dataset is set, so {party!r} cannot have its own table")
            if party != SERVER and party not in names:
                raise ValueError(f"clients.{party}: the clients are {names[0]} to {names[-1]}")

    def _check_images(self, name: str, dataset: Images) -> None:
        side, clients = self.data.side or dataset.side, len(self.client_names)
        if self.data.text:
            raise ValueError(f"data.text is for text, and {name} is images")
        if dataset.grey and (self.data.hub or self.data.side):
            raise ValueError(f'data.hub and data.side need data.dataset = "images", not {name!r}')
        if clients > side * side:
            raise ValueError(
                f"data.clients is {clients}, but {name} has only {side * side} columns"
            )
        if self.data.cut == "patches":
            if grid(clients)[1] > side:
                raise ValueError(f"{side} × {side} pixels cannot be cut into {clients} patches")
        elif clients > side and (
            self.model.features == "wavelets" or self.has_backbone or not dataset.grey
        ):
            what = "wavelets" if self.model.features == "wavelets" else "these strips"
            raise ValueError(f"{what} need whole pixel rows, so at most {side} data.clients")
