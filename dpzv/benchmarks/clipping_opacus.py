"""Opacus's ghost clipping on the same model and loss, as the clipping benchmark's peer."""

import warnings
from collections.abc import Callable, Iterable

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn

from dpzv.models.pretrained import import_extra
from dpzv.privacy.plan import Noise
from dpzv.zeroth.estimators import trainable


class OpacusGradient:
    """Like `PrivateGradient`, for an untied model and one micro-batch of exactly `rows`."""

    def __init__(self, model: nn.Module, noise: Noise, rows: int) -> None:
        _replace_conv1d(model)
        for layer in model.modules():
            # Opacus hooks only layers in training mode. Dropout, which has no weights, stays off.
            layer.training = not any(layer.children()) and bool(list(layer.parameters()))
            if isinstance(layer, nn.Embedding):  # it cannot follow positions that rows share
                layer.register_forward_pre_hook(
                    lambda _, args: args[0].expand(rows, -1).contiguous()
                )
        options = {"max_grad_norm": noise.clip, "loss_reduction": "mean"}
        self._module = GradSampleModuleFastGradientClipping(model, strict=False, **options)
        self._optimizer = DPOptimizerFastGradientClipping(
            torch.optim.SGD(trainable(model).values()),
            noise_multiplier=noise.multiplier,
            expected_batch_size=rows,
            **options,
        )

    def release(self, micro_batches: Iterable[Callable[[], Tensor]], divisor: float) -> None:
        (losses_of,) = micro_batches
        with warnings.catch_warnings(action="ignore"):  # torch's, about hooks on embeddings
            DPTensorFastGradientClipping(self._module, self._optimizer, losses_of()).backward()
        self._optimizer.pre_step()
        for weight in self._optimizer.params:
            weight.summed_grad = None


def _replace_conv1d(model: nn.Module) -> None:
    """Opacus has no ghost rule for Conv1D, and would build that layer's per-row gradients."""
    conv1d = import_extra("transformers").Conv1D
    for parent in list(model.modules()):
        for name, old in list(parent.named_children()):
            if isinstance(old, conv1d):
                new = nn.Linear(old.nx, old.nf, device="meta")
                new.weight = nn.Parameter(old.weight.T.contiguous(), old.weight.requires_grad)
                new.bias = old.bias
                setattr(parent, name, new)
