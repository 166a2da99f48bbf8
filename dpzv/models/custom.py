"""Users' own modules: loading them, and checking that they keep rows apart."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from dpzv.errors import InputError

# A ready module, or a function from (inputs, outputs) to one, or "module:factory" naming either.
ModuleSource = nn.Module | Callable[[int, int], nn.Module] | str

_PROBE_ROWS = 16


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw initial weights from `seed`, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build(source: ModuleSource, inputs: int, outputs: int, role: str) -> tuple[nn.Module, int]:
    """A checked float32 module in evaluation mode, and its true number of outputs.

    `role` names it in errors, as in "the encoder of client 'bank'".
    """
    made = _resolve(source, role) if isinstance(source, str) else source
    try:
        module = copy.deepcopy(made) if isinstance(made, nn.Module) else made(inputs, outputs)
    except Exception as error:
        raise InputError(
            f"{role} failed when called as factory({inputs}, {outputs}): {error!r}"
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{role} must be a torch.nn.Module, not {type(module).__name__}")
    module = module.to("cpu", torch.float32)
    rows = torch.randn(_PROBE_ROWS, inputs)
    given = copy.deepcopy(module)
    width = _run(module.eval(), rows, role).shape[1]  # this also sizes lazy layers
    _run(given, rows, role)
    for candidate in given, module:
        _require_separate_rows(candidate, rows, role)
    return module, width


def weight_scale(module: nn.Module) -> float:
    """The root mean square of the trainable weights, which sizes their updates."""
    weights = [w.detach().flatten() for w in module.parameters() if w.requires_grad]
    return max(float(torch.cat(weights).square().mean().sqrt()), 0.01) if weights else 0.0


def _resolve(text: str, role: str) -> nn.Module | Callable[[int, int], nn.Module]:
    location, _, name = text.rpartition(":")
    try:
        if location.endswith(".py"):
            path = Path(location)
            if str(path.parent) not in sys.path:  # so that the file can import its neighbours
                sys.path.append(str(path.parent))
            spec = importlib.util.spec_from_file_location(path.stem, path)
            assert spec is not None
            assert spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(location)
        found: nn.Module | Callable[[int, int], nn.Module] = getattr(module, name)
    except Exception as error:
        raise InputError(f"{role}: cannot load {text!r}: {error!r}") from error
    return found


def _run(module: nn.Module, rows: Tensor, role: str) -> Tensor:
    try:
        # The same seed gives dropout the same mask, so that it does not pass for mixing.
        with torch.no_grad(), seeded(0):
            outputs = module(rows.clone())
    except Exception as error:
        raise InputError(
            f"{role} failed on an input of shape {list(rows.shape)}, which is [rows, inputs]: "
            f"{error!r}. Give a factory(inputs, outputs), so that it gets the right size."
        ) from error
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != len(rows):
        raise InputError(f"{role} must return one tensor of shape [rows, outputs]")
    return outputs


def _require_separate_rows(module: nn.Module, rows: Tensor, role: str) -> None:
    """Change some rows, and see whether any other row's output moves, now or in a later call."""
    jittered = copy.deepcopy(module)
    with torch.no_grad():  # a layer that starts at zero would hide mixing until it is trained
        for weight in jittered.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    index = torch.arange(len(rows))
    for candidate in module, jittered:
        before = _run(copy.deepcopy(candidate), rows, role)
        # Any two rows differ in some bit of their index, so every pair is tried both ways.
        for changed in ((index >> bit) & 1 == side for bit in range(4) for side in (0, 1)):
            other = torch.where(changed[:, None], 10 * torch.randn_like(rows) + 3, rows)
            trial = copy.deepcopy(candidate)
            moved = _run(trial, other, role)[~changed]
            later = _run(trial, rows, role)
            if not (_same(moved, before[~changed]) and _same(later, before)):
                raise InputError(
                    f"{role} mixes rows: one row's output changed when other rows did, which "
                    "would void the privacy guarantee. Replace BatchNorm with LayerNorm or "
                    "GroupNorm, or freeze its statistics with .eval(), and take no mean, sort or "
                    "softmax over dimension 0."
                )


def _same(left: Tensor, right: Tensor) -> bool:
    return torch.allclose(left, right, rtol=1e-6, atol=1e-7, equal_nan=True)
