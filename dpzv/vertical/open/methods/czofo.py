"""VFL-CZOFO (Wang et al., NeurIPS 2023): zeroth order at the embeddings, first order below."""

import torch
from torch import Tensor, nn

from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Defaults, Learner, Tuning, Upload
from dpzv.vertical.open.methods.vafl import FirstOrder, first_order
from dpzv.zeroth.directions import Directions


class Czofo(FirstOrder):
    """The directions perturb the whole batch's embeddings, and come from the public seed."""

    tuning = Tuning(
        weak=Defaults(epochs=10, directions=128, rate=0.5, clip=0.1, start_gain=0.5, head_rate=2.0),
        strong=Defaults(
            epochs=10, directions=128, rate=0.5, clip=0.1, start_gain=0.5, head_rate=4.0
        ),
    )

    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner:
        def at_embeddings(step: int, rows: int, reply: Tensor) -> Tensor:
            return reply @ self._signs(step, rows, reply.device) / len(reply)

        return first_order(encoder, at_embeddings)

    def client_entries(self, rows: int, weights: int) -> int:
        return rows * self.link.directions * self.link.width

    def server_entries(self, rows: int) -> int:
        return 2 * rows * self.link.directions * self.link.width

    def answer(
        self, step: int, gradients: Tensor, upload: Upload, mechanism: GaussianMechanism
    ) -> Tensor:
        signs = self._signs(step, len(gradients), gradients.device)
        # [K, rows, width] times each row's own gradient: its slope along each direction.
        slopes = (signs.reshape(-1, *gradients.shape) * gradients).sum(2).T
        return mechanism.sum(slopes) / len(slopes)

    def _signs(self, step: int, rows: int, device: torch.device) -> Tensor:
        """[K, rows × width]."""
        link = self.link
        directions = Directions(f"embeddings {link.seed}".encode())
        return directions.signs(link.client, step, 0, link.directions, rows * link.width, device)
