"""The tuned model as a plain Hugging Face folder: trying it out, writing it, and checking it."""

import copy
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.finetuning.model import LanguageModel
from dpzv.runs.results import ModelCard
from dpzv.text import cause, size

log = logging.getLogger("dpzv.finetune")

MODEL_FOLDER = "model"
CARD_FILE = "dpzv.json"


class ModelFolder:
    """It is whole or absent, only its owner can read it, and it is never replaced."""

    def __init__(self, party_folder: Path) -> None:
        self.path = party_folder / MODEL_FOLDER
        self._partial = party_folder / f".{MODEL_FOLDER}.partial"

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def contains(self, path: str) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(own)) for own in (self.path, self._partial))

    def try_saving(
        self, model: LanguageModel | None, checkpoint: Mapping[str, Tensor], needed: int
    ) -> None:
        """Write the untrained model and a checkpoint, and delete them. `needed` is in bytes.

        Only a real write meets a quota, a limit on a file's size, or a model that cannot be saved.
        """
        with self._writing():
            if (free := shutil.disk_usage(self._partial).free) < needed:
                raise RunError(
                    f"cannot write {self.path.parent}: the run needs {size(needed)} there, and the "
                    f"disk has {size(free)} free"
                )
            if checkpoint:
                storage.write_tensors(self._partial / "checkpoint.safetensors", checkpoint, {})
        if model is not None:
            with self._writing():
                self._write(model)

    def save(self, model: LanguageModel, card: ModelCard) -> None:
        """`card` must hold nothing that ε does not cover."""
        with self._writing():
            self._write(model)
            storage.write_json(self._partial / CARD_FILE, card.as_dict())
            for path in *self._partial.rglob("*"), self._partial:
                path.chmod(0o700 if path.is_dir() else 0o600)
                storage.sync(path)
            storage.rename(self._partial, self.path)

    def require_card(self, card: ModelCard) -> None:
        """Refuse a folder that a run with this task and plan did not save."""
        path = self.path / CARD_FILE
        saved = ModelCard.read(path) if path.exists() else None
        if not saved or (saved.task, saved.privacy.events) != (card.task, card.privacy.events):
            raise InputError(f"{self.path} is not this run's model. Move it away, and resume.")
        self.verify(None)

    def checksums(self) -> dict[str, str]:
        """Each file's SHA-256, as `sha256sum` prints it."""
        return {name: self._checksum(name) for name in self._names()}

    def verify(self, checksums: Mapping[str, str] | None) -> None:
        """Without `checksums`, as in a run of version 1, the model is only seen to be there."""
        names = self._names()
        if checksums is None:
            if not any(name.endswith(".safetensors") for name in names):
                raise InputError(f"this run has finished, but {self.path} has lost its weights")
            return
        for name, checksum in checksums.items():
            if name not in names or self._checksum(name) != checksum:
                fault = "is not the file that it saved" if name in names else "is missing"
                raise InputError(
                    f"this run has finished, but {self.path / name} {fault}. Restore it from a "
                    "copy: a finished run never saves its model again."
                )
        if added := [name for name in names if name not in checksums]:
            log.warning("%s has files that this run did not save: %s", self.path, ", ".join(added))

    def _names(self) -> list[str]:
        files = filter(Path.is_file, self.path.rglob("*"))
        return sorted(path.relative_to(self.path).as_posix() for path in files)

    def _checksum(self, name: str) -> str:
        try:
            with (self.path / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {self.path / name}: {error.strerror}") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Within this the partial folder starts empty, and after it there is none."""
        shutil.rmtree(self._partial, ignore_errors=True)  # a kill may have left one
        try:
            with storage.writing(self.path):
                self._partial.mkdir(0o700)
                yield
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)

    def _write(self, model: LanguageModel) -> None:
        try:
            model.module.save_pretrained(self._partial)
            # Vectors are float32 even in a bf16 run, and loading must not round them.
            described = copy.deepcopy(model.module.config)
            described.dtype = torch.float32
            described.save_pretrained(self._partial)
            model.processor.tokenizer.save_pretrained(self._partial)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"model.name: transformers refuses to save this model: {cause(error)}"
            ) from error
        except Exception as error:  # tokenizers raises a bare Exception when the disk is full
            raise RunError(f"cannot write {self.path}: {cause(error)}") from error
