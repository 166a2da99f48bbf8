"""A frozen prefix: running it once, and keeping its output."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.models.tuning import find_blocks

log = logging.getLogger("dpzv.cache")


class _StopForward(Exception):
    """The pass has come to the first tuned block."""


class SplitTransformer:
    """A transformer, cut below its last `top_k` blocks.

    `forward` is any call of the model. It still makes the masks and positions in its own way.
    """

    def __init__(self, model: nn.Module, top_k: int) -> None:
        blocks = list(find_blocks(model))
        self._lower, self._first = blocks[:-top_k], blocks[-top_k]

    @torch.no_grad()
    def prefix(self, forward: Callable[[], object]) -> Tensor:
        """The states [rows, positions, width] that enter the first tuned block."""
        states: list[Tensor] = []

        def stop(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            states.append(args[0] if args else kwargs["hidden_states"])
            raise _StopForward

        with self._first.register_forward_pre_hook(stop, with_kwargs=True), suppress(_StopForward):
            forward()
        return states[0]

    def rest(self, states: Tensor, forward: Callable[[], Tensor]) -> Tensor:
        """What `forward` returns, with the lower blocks skipped and `states` in their place."""

        def enter(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (
                ((states, *args[1:]), kwargs)
                if args
                else (args, kwargs | {"hidden_states": states})
            )

        # A model takes its block's result either whole or by [0], and `_Skipped` serves both.
        skipped = _Skipped(states)
        for block in self._lower:
            vars(block)["forward"] = lambda *args, **kwargs: skipped
        try:
            with self._first.register_forward_pre_hook(enter, with_kwargs=True):
                return forward()
        finally:
            for block in self._lower:
                del vars(block)["forward"]


class _Skipped:
    """Stands for a skipped block's result, which nothing but the next block reads."""

    def __init__(self, states: Tensor) -> None:
        self._states = states

    def __getitem__(self, index: int) -> Tensor | None:
        return self._states if index == 0 else None


def cached(
    folder: Path | None, key_parts: Iterable[bytes | str], compute: Callable[[], Tensor]
) -> Tensor:
    """The result of `compute`, on the CPU, from `folder` if it holds one under the same key.

    The key must hold all that the result depends on. The files are as private as the rows.
    """
    if folder is None:
        return compute().cpu()
    digest = hashlib.sha256()
    for part in key_parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    path = folder / f"{digest.hexdigest()[:32]}.safetensors"
    if path.exists():
        try:
            return storage.read_tensors(path)[0]["output"]
        except (InputError, KeyError):
            log.warning("%s is damaged, so it is computed again", path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"model.cache_dir: cannot create {folder}: {error.strerror}") from error
    output = compute().cpu()
    if held := storage.lock(folder / ".lock", 60.0):  # two runs may compute the same file
        with held:
            try:
                storage.write_tensors(path, {"output": output}, {})
            except RunError as error:
                log.warning("%s. The run goes on without this cache.", error)
    return output
