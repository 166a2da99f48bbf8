"""The tuned model as a plain Hugging Face folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dpzv import storage
from dpzv.errors import RunError
from dpzv.finetuning.network import Network

MODEL_FOLDER = "model"
CARD_FILE = "dpzv.json"


def save_model(network: Network, folder: Path, card: Mapping[str, Any]) -> None:
    """The folder is whole or absent. `card` must hold nothing that ε does not cover."""
    from safetensors import SafetensorError

    partial, model = folder.with_name(f".{folder.name}.partial"), network.model
    for stale in partial, folder:  # of an attempt that died before its result was written
        shutil.rmtree(stale, ignore_errors=True)
    try:
        model.save_pretrained(partial)
        # Vectors are float32 even in a bf16 run, and loading must not round them.
        model.config.dtype = torch.float32
        model.config.save_pretrained(partial)
        network.encoder.tokenizer.save_pretrained(partial)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(f"cannot write {folder}: {error}. Make room, and add --resume.") from error
    storage.write_json(partial / CARD_FILE, card, 0o644)
    for path in partial.iterdir():
        storage.sync(path)
    storage.rename(partial, folder)
