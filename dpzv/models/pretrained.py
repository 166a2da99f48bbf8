"""Hugging Face models and tokenizers, by name or from a folder. They need the `text` extra."""

import ctypes
import importlib
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.text import cause, quote

Precision = Literal["fp32", "bf16"]
_CHUNK = 2**22


def import_extra(module: str) -> Any:
    """`transformers` or `peft`, with telemetry and chatter off."""
    # For a model without safetensors, transformers would post its name to a conversion service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the package {module}. Install the `text` extra: pip install '.[text]' "
            "in dpzv's folder."
        ) from error
    if module == "transformers":
        imported.logging.set_verbosity_error()
        imported.logging.disable_progress_bar()
    return imported


def load_config(name: str, role: str) -> Any:
    """`role` names the model in errors, as in "model.pretrained"."""
    with _loading(name, role):
        return import_extra("transformers").AutoConfig.from_pretrained(
            name, trust_remote_code=False
        )


def load_tokenizer(name: str, role: str) -> Any:
    with _loading(name, role):
        tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
    # Without its files, a tokenizer loads all the same, and turns every word into "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{role}: {quote(name)} has no tokenizer. Save one beside the model.")
    return tokenizer


def load_model(
    auto_class: str, name: str, role: str, precision: Precision = "fp32", **options: Any
) -> tuple[Any, set[str]]:
    """A model in evaluation mode, and the names of the weights that its files did not hold.

    `auto_class` is a name such as "AutoModel". Those weights are drawn from torch's generator.
    Pickled weights and code from the model's repository are never loaded.
    """
    with _loading(name, role):
        model, found = getattr(import_extra("transformers"), auto_class).from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            dtype=torch.float32,
            **options,
        )
    for parent in list(model.modules()):
        for child_name, child in list(parent.named_children()):
            # The same function in one pass over memory, where transformers' own takes seven.
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, child_name, nn.GELU(approximate="tanh"))
    if precision == "bf16":
        for weight in model.parameters():
            if weight.ndim > 1 and weight.is_contiguous():
                weight.data = _to_bfloat16(weight.data)
    set_precision(model, precision)
    return model.eval(), set(found["missing_keys"])


def set_precision(module: nn.Module, precision: Precision) -> None:
    """Store matrices in bfloat16, if asked. Run the module inside `autocast`.

    Vectors stay float32: a norm's gain is near 1, where bfloat16 cannot hold a shift of λ.
    """
    if precision == "fp32":
        return
    matrices = [weight for weight in module.parameters() if weight.ndim > 1]
    for weight in matrices:
        weight.data = weight.data.bfloat16()
    # What is left must let go of the mapped file too, or the file's pages stay resident.
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype != torch.bfloat16:
            tensor.data = tensor.data.clone()


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """Products in bfloat16, if asked, and norms and losses in float32."""
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def _to_bfloat16(weight: Tensor) -> Tensor:
    """A bfloat16 copy. It ruins `weight`, whose pages it gives back as it goes.

    Loaded weights are views of one mapped file, which would otherwise all stay resident.
    """
    copy = torch.empty_like(weight, dtype=torch.bfloat16)
    for source, target in zip(*(t.view(-1).split(_CHUNK) for t in (weight, copy)), strict=True):
        target.copy_(source)
        first = -(-source.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (source.data_ptr() + source.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and length > 0:
            place = ctypes.c_void_p(first), ctypes.c_size_t(length)
            ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)
    return copy


@contextmanager
def _loading(name: str, role: str) -> Iterator[None]:
    if os.path.isabs(name) and not os.path.isdir(name):
        raise InputError(f"{role}: the folder {name} does not exist")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{role}: cannot load {name!r}. It must be a Hugging Face model's name or folder, "
            f"with safetensors weights and no code of its own. ({cause(error)})"
        ) from error
