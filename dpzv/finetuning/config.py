"""Every key of a fine-tuning config. None means "derive it". See docs/finetuning.md."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from dpzv.config.loading import is_finetune, overridden, read_tree, validate
from dpzv.config.marks import FREE
from dpzv.config.schema import (
    Budget,
    Columns,
    Count,
    Device,
    Name,
    Names,
    Positive,
    Section,
    Width,
)
from dpzv.config.settings import Settings, fixed_settings
from dpzv.data.catalogue import DATASETS, Texts
from dpzv.errors import InputError


class DefaultPrompt(NamedTuple):
    template: str
    label_words: dict[str, str]  # by class, in the order of the hub's numbers
    validation_fraction: float


# All three data sets are GLUE's (Wang et al., arXiv 1804.07461).
DEFAULT_PROMPTS = {
    "sst2": DefaultPrompt("{sentence} It was {mask}.", {"0": "terrible", "1": "great"}, 0.015),
    "qnli": DefaultPrompt(
        "{sentence} {question} Does the text answer the question? {mask}.",
        {"entailment": "Yes", "not_entailment": "No"},
        0.05,
    ),
    "qqp": DefaultPrompt(
        "{question1} {question2} Do both ask the same? {mask}.", {"0": "No", "1": "Yes"}, 0.05
    ),
}


def glue_columns(name: str) -> Texts:
    """A known data set's columns, and its name on the hub."""
    found = DATASETS[name]
    assert isinstance(found, Texts)
    return found


Task = Literal["prompt", "classifier", "next-token"]


class Model(Section):
    name: Annotated[Name, FREE]  # a resumed run compares its weights instead
    tune: Literal["full", "head", "top-k", "lora"] | None = None
    last_layer: bool | None = None
    top_k: Count = 1
    lora_rank: Annotated[int, Field(gt=0, le=1024)] = 8
    precision: Literal["fp32", "bf16"] = "fp32"
    tie_embeddings: bool | None = None
    max_tokens: Count | None = None
    cache_megabytes: Annotated[int, Field(ge=0), FREE] = 1000
    cache_dir: Annotated[str | None, FREE] = None
    save: Annotated[bool, FREE] = True


class Data(Section):
    dataset: Literal["sst2", "qnli", "qqp"] | None = None
    root: Annotated[str | None, FREE] = None
    train: Annotated[str | None, FREE] = None
    validation: Annotated[str | None, FREE] = None
    test: Annotated[str | None, FREE] = None
    text: Columns | None = None
    label: Name | None = None
    classes: Names | None = None
    encoding: str | None = None
    delimiter: str | None = None
    shots: Count | None = None
    train_rows: Count | None = None
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    validation_rows: Annotated[int, Field(ge=0)] = 1000
    test_rows: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.dataset is None) == (self.train is None):
            raise ValueError("set either dataset or train, the file of training rows")
        if self.dataset and (self.validation or self.test or self.label or self.classes):
            raise ValueError("a known dataset has its own validation, test, label and classes")
        if self.shots and self.train_rows:
            raise ValueError("set shots or train_rows, not both")
        if self.root and not self.dataset:
            raise ValueError("root is the folder of a known dataset, and none is named")
        return self


class Prompt(Section):
    template: Name | None = None
    label_words: dict[str, Name] | None = None
    loss: Literal["labels", "vocabulary"] = "labels"


class Privacy(Budget):
    delta_exponent: Annotated[float, Field(ge=1, le=2)] | None = None
    clipping: Annotated[Literal["ghost", "per-sample"], FREE] = "ghost"
    cross_terms: bool = True
    sampling: Literal["poisson", "shuffle"] | None = None


class Train(Section):
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    batch_size: Count | None = None
    micro_batch: Annotated[Count | None, FREE] = None
    pad: bool = False
    directions: Width | None = None
    smoothing: Annotated[float, Field(ge=1e-6, le=1)] = 1e-3
    learning_rate: Positive | None = None
    rate: Positive = 1.0
    evaluations: Annotated[int, Field(ge=0, le=1000), FREE] = 4


class FinetuneConfig(Section):
    method: Literal["dpzero", "mezo", "dp-sgd", "sgd"] = "dpzero"
    task: Task | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Annotated[Device, FREE] = "auto"
    tensorboard: Annotated[bool | None, FREE] = None
    model: Model
    data: Data
    prompt: Prompt = Prompt()
    privacy: Privacy = Privacy()
    train: Train = Train()

    @property
    def first_order(self) -> bool:
        return self.method in ("sgd", "dp-sgd")

    @property
    def noisy(self) -> bool:
        return self.method in ("dpzero", "dp-sgd") and math.isfinite(self.privacy.epsilon)

    @property
    def clips(self) -> bool:
        return self.noisy or (self.method in ("dpzero", "dp-sgd") and self.privacy.clip is not None)

    @property
    def micro_batch(self) -> int:
        """Logits over a vocabulary at every place take the most memory."""
        return self.train.micro_batch or (8 if self.chosen_task == "next-token" else 32)

    @property
    def why_not_private(self) -> str | None:
        if self.method in ("mezo", "sgd"):
            return f'method "{self.method}" adds no noise'
        if not self.noisy:
            return "privacy.epsilon is inf"
        if self.privacy.insecure_noise_seed is not None:
            return "privacy.insecure_noise_seed makes the noise predictable"
        if not self.privacy.cross_terms:
            return "privacy.cross_terms is false, so a row can pass the clip norm"
        return None

    @property
    def chosen_task(self) -> Task:
        if self.task:
            return self.task
        if self.data.dataset or self.prompt.template or self.prompt.label_words:
            return "prompt"
        return "classifier" if self.data.label else "next-token"

    @property
    def chosen_tune(self) -> Literal["full", "head", "top-k", "lora"]:
        cheap = not self.first_order and self.chosen_task != "next-token"
        return self.model.tune or ("head" if cheap else "full")

    @property
    def caches_states(self) -> bool:
        """Whether the model runs once for each row, and only its last layer trains."""
        return self.chosen_tune == "head" and self.chosen_task != "next-token"

    @property
    def tunes_last_layer(self) -> bool:
        """Whether a new run tunes the last layer apart, beside the weights that `tune` names."""
        if self.model.last_layer is not None:
            return self.model.last_layer and not self.caches_states
        published = self.train.learning_rate or self.model.tie_embeddings is not None
        return not (self.caches_states or published or self._why_no_last_layer)

    @property
    def _why_no_last_layer(self) -> str | None:
        if self.chosen_task == "next-token":
            return 'task "next-token", which has no classes'
        if self.prompt.loss == "vocabulary":
            return 'prompt.loss = "vocabulary"'
        if self.model.tie_embeddings and self.chosen_task == "prompt":
            return "model.tie_embeddings = true, since it changes output rows alone"
        return None if self.privacy.cross_terms else "privacy.cross_terms = false"

    @property
    def template(self) -> str:
        """A known data set's ends at the mask for a causal model: see `PromptTemplate`."""
        known = DEFAULT_PROMPTS[self.data.dataset].template if self.data.dataset else ""
        return self.prompt.template or known

    @property
    def label_words(self) -> dict[str, str]:
        known = DEFAULT_PROMPTS[self.data.dataset].label_words if self.data.dataset else {}
        return self.prompt.label_words or known

    def lasting_settings(self) -> Settings:
        """What a run must keep when it resumes."""
        return fixed_settings(self)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        task, labelled = self.chosen_task, self.data.dataset or self.data.label
        if task != "next-token" and not labelled:
            raise ValueError(f'task "{task}" needs data.label, the column that is to be predicted')
        if task == "next-token" and self.data.shots:
            raise ValueError('data.shots counts rows of each class, and "next-token" has none')
        if task == "prompt" and not (self.template and len(self.label_words) > 1):
            raise ValueError(
                'task "prompt" needs prompt.template, as in "{text} It was {mask}.", and '
                "prompt.label_words, a word for each of two or more classes"
            )
        if self.caches_states and self.prompt.loss == "vocabulary":
            raise ValueError('prompt.loss = "vocabulary" needs a model.tune other than "head"')
        if self.chosen_tune == "head" and task != "classifier" and self.model.tie_embeddings:
            raise ValueError(
                'model.tune = "head" changes output rows alone, so tie_embeddings cannot be true'
            )
        if self.model.last_layer and self._why_no_last_layer:
            raise ValueError(f"model.last_layer cannot be true with {self._why_no_last_layer}")
        if self.model.last_layer is False and self.chosen_tune == "head":
            raise ValueError('model.tune = "head" is the last layer, so last_layer cannot be false')
        ghost = self.method == "dp-sgd" and self.privacy.clipping == "ghost"
        if not (self.privacy.cross_terms or ghost or self.method == "sgd"):
            raise ValueError('privacy.cross_terms is for "dp-sgd" with privacy.clipping = "ghost"')
        if self.first_order and self.model.precision == "bf16" and not self.caches_states:
            raise ValueError(
                f"Adam's updates would round away in bf16, so {self.method} needs model.precision "
                '= "fp32", or model.tune = "head"'
            )
        return self


def load_finetune(path: Path, settings: Mapping[str, Any] | None = None) -> FinetuneConfig:
    return build_finetune(read_tree(path), settings, str(path))


def build_finetune(
    tree: Mapping[str, Any], settings: Mapping[str, Any] | None = None, origin: str = "the config"
) -> FinetuneConfig:
    merged = overridden(tree, settings)
    if not is_finetune(merged):
        raise InputError(
            f"{origin}: model.name is not set, so this is no fine-tuning config. A vertical config "
            "is for `dpzv simulate`, and a spec for `dpzv sweep`."
        )
    return validate(FinetuneConfig, {"model": {}, "data": {}} | merged, origin)
