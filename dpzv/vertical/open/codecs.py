"""What `train.codec` means for each tensor of the open protocol."""

from dataclasses import dataclass

from dpzv.transport.messages import FILL, HOLDOUT, STEP
from dpzv.vertical.open.methods.base import Method


@dataclass(frozen=True)
class Codec:
    """Each field is a `Message.precision`."""

    differences: str
    embeddings: str  # in a step and in the cache fill, which the next epoch overwrites
    lasting: str  # embeddings that the refit head learns from, or that are scored
    row_replies: str = "fp32"  # gradients, under a method that replies with one for each row

    def precision(self, kind: str) -> str | dict[str, str]:
        if kind == STEP:
            return {"embeddings": self.embeddings, "differences": self.differences}
        # Held-out rows go at full precision, so that scores match later predictions.
        return {FILL: self.embeddings, HOLDOUT: "fp32"}.get(kind, self.lasting)

    def reply_precision(self, method: Method) -> str:
        """A reply is rounded after its noise, which costs no privacy."""
        return self.row_replies if method.replies_by_row else "fp32"

    def reply_shape(self, method: Method, rows: int) -> tuple[int, ...]:
        """Flat, unless each row has a scale."""
        flat = self.reply_precision(method) == "fp32"
        return (method.reply_size(rows),) if flat else (rows, method.link.width)


CODECS = {name: Codec(name, name, name) for name in ("fp32", "fp16", "int8")} | {
    "int4": Codec("packed4", "packed4", "packed8", "packed4"),
    "int2": Codec("packed2", "packed4", "packed8", "packed2"),
}
