"""The `[audit]` table of a fine-tuning config. See docs/experiments.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dpzv.audits.options import Confidence, Several
from dpzv.config.schema import Count, Name, Section

MODEL, STEPS = "model", "steps"
VMR, AIR, ACR = "vmr", "air", "acr"
GAMES, MEASURES = (MODEL, STEPS), (VMR, AIR, ACR)
_GROUPS = {"bound": GAMES, "secrets": MEASURES}

_Part = Literal["bound", "model", "steps", "secrets", "vmr", "air", "acr"]
_Few = Annotated[int, Field(ge=1, le=1000)]


class LanguageOptions(Section):
    """None means "derive it"."""

    parts: Several[_Part] = Field(default=["bound", "secrets"])
    confidence: Confidence = 0.95
    canaries: Annotated[int, Field(ge=2, le=100_000)] | None = None
    guesses: Count | None = None
    secrets: _Few = 8
    secrets_file: Name | None = None
    held_out: Annotated[int, Field(ge=0, le=1000)] = 4
    repeats: Several[Annotated[int, Field(ge=0, le=10_000)]] = Field(default=[1])
    decodings: _Few = 10
    searches: _Few = 3
    search_steps: Annotated[int, Field(ge=0, le=100_000)] = 20
    search_candidates: _Few = 32
    longest_prompt: _Few | None = None

    def asks_for(self, part: str) -> bool:
        return any(part in _GROUPS.get(name, (name,)) for name in self.parts)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.canaries and self.guesses and self.guesses > self.canaries:
            raise ValueError(f"guesses is {self.guesses}, more than the {self.canaries} canaries")
        if self.secrets_file and "secrets" in self.model_fields_set:
            raise ValueError("set secrets, the number to make up, or secrets_file, not both")
        return self
