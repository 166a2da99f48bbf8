"""DP-SGD's gradient: each row's own, clipped over all trainable tensors, summed and noised."""

from dpzv.finetuning.gradients.private import PrivateGradient

__all__ = ["PrivateGradient"]
