"""A client's side of DPZV, for an encoder with a tuned backbone."""

import torch
from torch import Tensor

from dpzv.models.custom import seeded
from dpzv.models.deep import DeepEncoder
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.layered import LayeredEstimator
from dpzv.zeroth.precision import smoothing_for, without_tf32


class LayeredLearner:
    """All K directions perturb the last layer, and the first few the backbone too.

    Each of those costs two passes of the backbone, and the others none.
    """

    def __init__(
        self, encoder: DeepEncoder, directions: Directions, count: int, smoothing: float
    ) -> None:
        self._encoder = encoder
        self._deep = min(encoder.options.directions, count)
        settings = encoder.backbone.settings
        self._smoothing = smoothing_for(smoothing, settings.precision, settings.tune)
        self._top = DenseEstimator(encoder.top, directions, count, smoothing)
        self.estimator = LayeredEstimator(
            trainable(encoder.backbone), directions, self._deep, self._smoothing
        )

    @torch.no_grad()
    @without_tf32()
    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        top, rows = self._encoder.top, len(inputs)
        centre = inputs.new_empty((rows, top.linear.in_features), dtype=torch.float32)
        deep = centre.new_empty(rows, self._deep, top.linear.out_features)
        for part in self._encoder.backbone.micro_batches(rows):
            centre[part], deep[part] = self._probe(step, inputs[part])
        embeddings, differences = self._top.probe(step, centre)
        # A direction's two parts add up, to O(λ²).
        differences[:, : self._deep] += self._encoder.gain * deep
        return embeddings, differences

    @torch.no_grad()
    @without_tf32()
    def balancing_gain(self) -> float:
        """At this gain, the backbone's differences on made-up rows are as large as the top's.

        They are far larger by themselves. They would use up the clip norm, and drown the top's.
        """
        backbone, top = self._encoder.backbone, self._encoder.top
        with seeded(0):
            samples = backbone.examples()[: backbone.micro_batch].to(backbone.device)
        others = samples.new_zeros(len(samples), top.linear.in_features - backbone.width)
        centre, deep = self._probe(0, torch.cat([samples, others], dim=1))
        ratio = self._top.probe(0, centre)[1].square().mean() / deep.square().mean()
        return min(float(ratio.sqrt().nan_to_num(1.0)), 1.0)

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        """The backbone's slopes, whose gradient is never built, then the last layer's gradients."""
        return [reply[: self._deep], *self._top.gradient(step, reply)]

    def _probe(self, step: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What enters the last layer, and the embeddings' differences by the backbone alone."""
        backbone, top = self._encoder.backbone, self._encoder.top
        samples, states, others = self._encoder.split(rows)
        if states is None:
            states = backbone.prefix(samples)
        pooled, differences = self.estimator.probe(step, lambda: backbone(samples, states))
        centre = torch.cat([pooled, others], dim=1)
        shifts = torch.nn.functional.pad(differences * self._smoothing, (0, others.shape[1]))
        plus, minus = top(centre[:, None] + shifts), top(centre[:, None] - shifts)
        return centre, (plus - minus) / (2 * self._smoothing)
