"""VAFL (Chen, Jin, Sun, Yin, arXiv 2007.06081): asynchronous first-order training."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dpzv.models.deep import DeepEncoder
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Defaults, Learner, Method, Tuning, Upload
from dpzv.zeroth.estimators import trainable


class Backpropagation:
    """`at_embeddings` turns (step, rows, reply) into the gradient at the embeddings."""

    def __init__(self, encoder: nn.Module, at_embeddings: Callable[[int, int, Tensor], Tensor]):
        self._encoder = encoder
        self._weights = list(trainable(encoder).values())
        self._at_embeddings = at_embeddings
        self._graph: tuple[int, Tensor] | None = None

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, None]:
        return self._forward(step, inputs).detach(), None

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        embeddings, self._graph = self._forward(step, inputs), None
        outer = self._at_embeddings(step, len(inputs), reply).view(embeddings.shape)
        return list(torch.autograd.grad(embeddings, self._weights, outer, materialize_grads=True))

    def _forward(self, step: int, inputs: Tensor) -> Tensor:
        if self._graph is None or self._graph[0] != step:
            with torch.enable_grad():
                self._graph = step, self._encoder(inputs)
        return self._graph[1]


class _Recomputation:
    """No graph waits for the reply. Each micro-batch runs again, and their gradients add up."""

    def __init__(self, encoder: DeepEncoder, at_embeddings: Callable[[int, int, Tensor], Tensor]):
        self._encoder = encoder
        self._at_embeddings = at_embeddings

    @torch.no_grad()
    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, None]:
        return self._encoder(inputs), None

    @torch.enable_grad()
    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        outer = self._at_embeddings(step, len(inputs), reply).view(len(inputs), -1)
        for part in self._encoder.backbone.micro_batches(len(inputs)):
            self._encoder(inputs[part]).backward(outer[part])
        weights = trainable(self._encoder).values()
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        self._encoder.zero_grad()
        return gradients


def first_order(encoder: nn.Module, at_embeddings: Callable[[int, int, Tensor], Tensor]) -> Learner:
    if isinstance(encoder, DeepEncoder) and encoder.options.recompute:
        return _Recomputation(encoder, at_embeddings)
    return Backpropagation(encoder, at_embeddings)


class FirstOrder(Method):
    """A method whose clients backpropagate what the reply says about their embeddings."""

    @classmethod
    def keeps_rows_apart(cls, fitted: bool) -> bool:
        return False  # a row's features shape the gradient, and so every later upload

    def optimiser(self, encoder: nn.Module, stated: str | None) -> str:
        return stated or ("adamw" if isinstance(encoder, DeepEncoder) else "sgd")


class Vafl(FirstOrder):
    """Each row's gradient goes back to the client, clipped and noised on its own."""

    tuning = Tuning(
        weak=Defaults(epochs=10, rate=0.3, clip=0.1, start_gain=1.0, head_share=0.15),
        strong=Defaults(
            epochs=10, clip=0.1, start_gain=0.5, head_share=0.15, head_rate=2.0, head_steps=1600
        ),
        # Without noise this is `label-rr` without its lies, so it takes that one's settings.
        exact=Defaults(epochs=20, start_gain=0.05, head_rate=2.0),
    )

    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner:
        return first_order(encoder, lambda step, rows, reply: reply)

    def reply_size(self, rows: int) -> int:
        return rows * self.link.width

    def server_entries(self, rows: int) -> int:
        return 11 * rows * self.link.width

    def answer(
        self, step: int, gradients: Tensor, upload: Upload, mechanism: GaussianMechanism
    ) -> Tensor:
        return mechanism.each_row(gradients) / len(gradients)
