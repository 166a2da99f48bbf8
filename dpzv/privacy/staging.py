"""Noise the size of a model, on its way from the secret generator to a device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dpzv.privacy.randomness import SecretRandom

_BLOCK = 1 << 15  # draws at a time, few enough to stay in the processor's cache
_PIECE = 1 << 22  # draws in one copy to a GPU: 32 MiB. A multiple of `_BLOCK`.


class StagedNoise:
    """Standard normal float64 draws for tensors of these `sizes`, which take them in order.

    The numbers are the same on every device. For a GPU they are drawn ahead into pinned memory,
    in pieces that span tensors, and a piece is copied while the next one is drawn.
    """

    def __init__(self, random: SecretRandom, sizes: Sequence[int], device: torch.device) -> None:
        self._random, self._device = random, device
        on_cpu = device.type == "cpu"
        self._span = span = _BLOCK if on_cpu else _PIECE
        lengths = [min(span, size - start) for size in sizes for start in range(0, size, span)]
        self._draws = map(random.bulk_normal, lengths) if on_cpu else self._staged(lengths)

    def beside(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views that cover the next tensor [size], each with noise of its length."""
        for start in range(0, len(flat), self._span):
            yield flat[start : start + self._span], next(self._draws).to(flat.device)

    def _staged(self, lengths: Sequence[int]) -> Iterator[Tensor]:
        for piece in _pieces(lengths):
            # torch hands out a freed pinned block again only once its copy has ended.
            pinned = torch.empty(sum(piece), dtype=torch.float64, pin_memory=True)
            for span in pinned.split(piece):
                for block in span.split(_BLOCK):
                    block.copy_(self._random.bulk_normal(len(block)))
            yield from pinned.to(self._device, non_blocking=True).split(piece)


def _pieces(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Runs of consecutive lengths that add up to at most `_PIECE`."""
    piece: list[int] = []
    for length in lengths:
        if sum(piece) + length > _PIECE:
            yield piece
            piece = []
        piece.append(length)
    yield piece
