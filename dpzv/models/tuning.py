"""Which of a pretrained model's tensors are tuned."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from dpzv.errors import InputError
from dpzv.models.pretrained import import_extra

Mode = Literal["full", "head", "top-k", "lora"]


def find_blocks(model: nn.Module) -> nn.ModuleList:
    """A transformer's stack of blocks: the list of modules that holds the most weights."""
    lists = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part)]
    if not lists:
        raise InputError(
            f'{type(model).__name__} has no stack of blocks, so tune must be "full" or "head"'
        )
    return max(lists, key=lambda part: sum(weight.numel() for weight in part.parameters()))


def tune(
    backbone: nn.Module,
    mode: Mode,
    top_k: int = 1,
    lora_rank: int = 8,
    blocks: Sequence[nn.Module] | None = None,
) -> None:
    """Leave `requires_grad` on exactly the backbone's tensors that `mode` names.

    "head" names none of them, "top-k" those of the last blocks, and "lora" new low-rank pairs
    beside every matrix of the blocks, drawn from torch's generator. `blocks` is for a backbone
    that is no transformer.
    """
    backbone.requires_grad_(mode == "full")
    if mode in ("full", "head"):
        return
    stack = list(find_blocks(backbone) if blocks is None else blocks)
    if mode == "lora":
        _add_lora(backbone, stack, lora_rank)
        return
    if top_k > len(stack):
        raise InputError(f"top_k is {top_k}, but the model has only {len(stack)} blocks")
    for block in stack[-top_k:]:
        block.requires_grad_(True)


def merge_lora(backbone: nn.Module) -> None:
    """Fold the low-rank pairs into their matrices, which leaves a plain model."""
    for parent in list(backbone.modules()):
        for name, child in list(parent.named_children()):
            if hasattr(child, "lora_A"):
                child.merge()  # type: ignore[operator]
                setattr(parent, name, child.base_layer)
    vars(backbone).pop("peft_config", None)


def _add_lora(backbone: nn.Module, blocks: Sequence[nn.Module], rank: int) -> None:
    peft = import_extra("peft")
    inside = {id(part) for block in blocks for part in block.modules()}
    targets = {
        name: part
        for name, part in backbone.named_modules()
        if id(part) in inside and _is_matrix(part)
    }
    if not targets:
        raise InputError('tune = "lora" found no linear or convolution layer in the blocks')
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=list(targets),
        fan_in_fan_out=all(map(_is_transposed, targets.values())),
    )
    peft.inject_adapter_in_model(config, backbone)
    backbone.eval()
    for name, weight in backbone.named_parameters():
        if weight.requires_grad_("lora_" in name).requires_grad:
            weight.data = weight.data.float()  # they are few, and start near zero


def _is_matrix(part: nn.Module) -> bool:
    whole_convolution = isinstance(part, nn.Conv2d) and part.groups == 1
    return isinstance(part, nn.Linear) or whole_convolution or _is_transposed(part)


def _is_transposed(part: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(part).__name__ == "Conv1D"
