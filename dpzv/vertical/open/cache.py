"""The server's latest embeddings of every row, beside its own features."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

# No client can push the head's inputs further than this, whatever it sends.
BOUND = 100.0


class Cache:
    """`values` is [rows, own features + every client's width], and always finite."""

    def __init__(self, own: Tensor, widths: Mapping[str, int]) -> None:
        ends = list(itertools.accumulate(widths.values(), initial=own.shape[1]))
        self.columns = {
            name: slice(*pair) for name, pair in zip(widths, itertools.pairwise(ends), strict=True)
        }
        self.values = own.new_zeros(len(own), ends[-1])
        self.values[:, : ends[0]] = own

    def store(self, client: str, first: int, embeddings: Tensor) -> None:
        """Replace a client's embeddings of consecutive rows."""
        self._merge(self.values[first : first + len(embeddings)], client, embeddings)

    def refresh(self, client: str, rows: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Replace them for `rows`. Returns those whole rows, and which were finite [rows, 1]."""
        block = self.values.index_select(0, rows)
        finite = self._merge(block, client, embeddings)
        self.values.index_copy_(0, rows, block)
        return block, finite

    def _merge(self, block: Tensor, client: str, embeddings: Tensor) -> Tensor:
        """A row that is not finite keeps its old embedding."""
        embeddings = embeddings.to(block.device)
        finite = embeddings.abs().amax(1, keepdim=True) < torch.inf
        part = block[:, self.columns[client]]
        part.copy_(torch.where(finite, embeddings.clamp(-BOUND, BOUND), part))
        return finite
