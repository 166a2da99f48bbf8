"""DP-SGD's gradient: each row's own, clipped over all trainable tensors, summed and noised."""

from dpzv.finetuning.gradients.clipping import PrivateGradient

__all__ = ["PrivateGradient"]
