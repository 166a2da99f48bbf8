"""From a piece's bytes to what an image model takes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PRETRAINED_SIZE = 224
_PIXELS_A_PASS = 2**18


@dataclass(frozen=True)
class Pixels:
    shape: tuple[int, ...]  # channels, height and width, as held
    size: tuple[int, ...]  # height and width, as the model gets them
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    spread: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __call__(self, samples: Tensor) -> Tensor:
        """[rows, inputs] from 0 to 255, to [rows, 3, height, width]. Grey fills all channels."""
        images = samples.reshape(-1, *self.shape) / 255
        mean, spread = (images.new_tensor(part).view(-1, 1, 1) for part in (self.mean, self.spread))
        images = (images - mean) / spread
        if self.size != self.shape[1:]:
            shrinks = self.size[1] < self.shape[2]
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=shrinks)
        return images

    @property
    def usual_rows(self) -> int:
        return min(_PIXELS_A_PASS // (self.size[0] * self.size[1]), 256)

    def describe(self) -> str:
        """Stored fingerprints hash this text, so it stays whatever the class is called."""
        scaling = f"mean={self.mean}, spread={self.spread}"
        return f"Pixels(shape={self.shape}, size={self.size}, {scaling})"

    def examples(self) -> Tensor:
        noise = torch.randint(256, (3, *self.shape), dtype=torch.uint8).flatten(1)
        return noise // torch.tensor([[1], [2], [8]], dtype=torch.uint8)


def scaled(shape: tuple[int, ...], longer: int | None, multiple: int = 1) -> tuple[int, ...]:
    """The height and width with the longer of them at `longer`, in whole patches."""
    factor = (longer or max(shape[1:])) / max(shape[1:])
    return tuple(max(round(side * factor / multiple), 1) * multiple for side in shape[1:])
