"""Users' own modules: loading them, and checking what every use of them needs."""

import copy
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpzv.errors import InputError

# A ready module, or a function from (inputs, outputs) to one, or "module:factory" naming either.
ModuleSource = nn.Module | Callable[[int, int], nn.Module] | str

PROBE_ROWS = 16


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` on every device, and leave the caller's generators as they were.

    A process that has not started CUDA is spared its memory.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def build(source: ModuleSource, inputs: int, outputs: int, role: str) -> tuple[nn.Module, int]:
    """A checked float32 module in evaluation mode, and its true number of outputs.

    `role` names it in errors, as in "the encoder of client 'bank'".
    """
    made = load_named(source, role) if isinstance(source, str) else source
    if isinstance(made, nn.Module):
        module = copy_module(made, role)
        sizing = "A factory(inputs, outputs) in place of a ready module gets the right sizes."
    else:
        with user_errors(f"{role} failed when called as factory({inputs}, {outputs})"):
            module = made(inputs, outputs)
        sizing = f"Check that the factory builds it for {inputs} inputs."
    if not isinstance(module, nn.Module):
        raise InputError(f"{role} must be a torch.nn.Module, not {type(module).__name__}")
    with user_errors(f"{role} cannot be moved to the CPU in float32"):
        module = module.to("cpu", torch.float32)
    rows = torch.randn(PROBE_ROWS, inputs)
    given = copy_module(module, role)
    width = run(module.eval(), rows, role, sizing).shape[1]  # this also sizes lazy layers
    run(given, rows, role)
    for candidate in module, given:
        _require_separate_rows(candidate, rows, role)
    _adapt(module, rows, width, role)
    return module, width


def weight_scale(module: nn.Module) -> float:
    """The root mean square of the trainable weights, which sizes their updates."""
    weights = [w.detach().flatten() for w in module.parameters() if w.requires_grad]
    return max(float(torch.cat(weights).square().mean().sqrt()), 0.01) if weights else 0.0


@contextmanager
def user_errors(problem: str, remedy: str = "") -> Iterator[None]:
    """Whatever a user's code raises inside becomes an error that starts with `problem`."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{problem}: {_brief(error)}. {remedy}".strip()) from error


def copy_module(module: nn.Module, role: str) -> nn.Module:
    # weight_norm and pruning keep a weight computed from others, which deepcopy refuses.
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    remedy = "Keep open files, locks and generators out of its attributes."
    with user_errors(f"{role} cannot be copied with copy.deepcopy", remedy):
        twin = copy.deepcopy(module, computed)
    if isinstance(module, torch.jit.ScriptModule):  # whose copies stay in the original's graph
        for weight, original in zip(twin.parameters(), module.parameters(), strict=True):
            weight.detach_().requires_grad_(original.requires_grad)
    return twin


@torch.no_grad()
def with_noisy_weights(module: nn.Module, role: str) -> nn.Module:
    """A copy with other weights. A layer that starts at zero hides what it will do once trained."""
    module = copy_module(module, role)
    for weight in module.parameters():
        if weight.is_floating_point():
            weight.add_(0.1 * torch.randn_like(weight))
    return module


def run(module: nn.Module, rows: Tensor, role: str, sizing: str = "", seed: int = 0) -> Tensor:
    """[rows, inputs] to [rows, outputs], or an error that says why not."""
    try:
        # The same seed gives dropout the same mask, so that it does not pass for mixing.
        with torch.no_grad(), seeded(seed):
            outputs = module(rows.clone())
    except Exception as error:
        raise InputError(
            f"{role} failed on an input of shape {list(rows.shape)}, which is [rows, inputs]"
            f"{_diagnosis(module, error, sizing)}".strip()
        ) from error
    if not isinstance(outputs, Tensor):
        found = f"a {type(outputs).__name__}"
    elif outputs.ndim != 2 or len(outputs) != len(rows) or not outputs.shape[1]:
        found = f"shape {list(outputs.shape)}"
    elif not outputs.is_floating_point() or outputs.layout != torch.strided:
        found = f"a tensor of {outputs.layout if outputs.is_floating_point() else outputs.dtype}"
    else:
        return outputs
    raise InputError(
        f"{role} must return one dense float tensor of shape [rows, outputs], but for an input of "
        f"shape {list(rows.shape)} it returns {found}"
    )


def same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and torch.allclose(left, right, 1e-6, 1e-7, equal_nan=True)


def load_named(text: str, role: str) -> Any:
    """What "module:name" names. The text must come from this party's own config."""
    location, _, name = text.rpartition(":")
    with user_errors(f"{role}: cannot load {text!r}"):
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
        return getattr(module, name)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"


def _diagnosis(module: nn.Module, error: Exception, sizing: str) -> str:
    """The rest of a sentence: the innermost layer that raised `error`, and the remedy."""
    names = {id(layer): name for name, layer in module.named_modules() if name}
    where, got_tuple = "", False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer = frame.f_locals.get("self")
        if frame.f_code.co_name == "forward" and id(layer) in names:
            where = f", in its layer {names[id(layer)]!r} ({type(layer).__name__})"
            got_tuple = isinstance(frame.f_locals.get("input"), tuple)
    if got_tuple:
        return (
            f"{where}, which got a tuple in place of a tensor. Layers such as LSTM and GRU return "
            "(output, state): write a module that passes on the output alone."
        )
    about_sizes = any(word in str(error) for word in ("shape", "size"))
    return f"{where}: {_brief(error)}. {sizing * about_sizes}"


def _require_separate_rows(module: nn.Module, rows: Tensor, role: str) -> None:
    """Change some rows, and see whether any other row's output moves, now or in a later call."""
    index = torch.arange(len(rows))
    for candidate in module, with_noisy_weights(module, role):
        repeated = copy_module(candidate, role)
        before, again = run(repeated, rows, role), run(repeated, rows, role)
        if not same(before, run(copy_module(candidate, role), rows, role)):
            raise InputError(
                f"{role} gives different outputs for the same rows. It draws random numbers from "
                "outside PyTorch, or reads something that changes, such as a global counter. Make "
                "its output depend on its input and its weights alone."
            )
        # Any two rows differ in some bit of their index, so every pair is tried both ways.
        for changed in ((index >> bit) & 1 == side for bit in range(4) for side in (0, 1)):
            other = torch.where(changed[:, None], 10 * torch.randn_like(rows) + 3, rows)
            trial = copy_module(candidate, role)
            if not same(run(trial, other, role)[~changed], before[~changed]):
                raise _mixing(role, _mixing_remedy(module))
            if not same(run(trial, rows, role), again):
                raise _mixing(role, "It remembers the rows of earlier calls: keep no such state.")
        if not same(before, again):
            raise InputError(
                f"{role} gives different outputs for the same rows, since each call changes its "
                f"state{_changed_buffer(candidate, repeated)}. Keep no such state. If it changes "
                "only in training mode, as spectral_norm's does, freeze it with .eval()."
            )


def _mixing(role: str, remedy: str) -> InputError:
    return InputError(
        f"{role} mixes rows: one row's output changed when other rows did, which would void the "
        f"privacy guarantee. {remedy}"
    )


def _mixing_remedy(module: nn.Module) -> str:
    for name, layer in module.named_modules():
        which = f"Its layer {name!r} ({type(layer).__name__})" if name else "It"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            remedy = f"{which} uses the batch's statistics. Replace BatchNorm with LayerNorm"
            if not layer.track_running_stats:
                return f"{remedy}."
            if layer.training:
                return f"{remedy}, or freeze its statistics with .eval()."
    if any(isinstance(layer, nn.RNNBase | nn.MultiheadAttention) for layer in module.modules()):
        return (
            "A recurrent or attention layer may be reading the rows as one sequence: give it "
            "[rows, steps, features] and batch_first=True."
        )
    return "Take no mean, maximum, sort or softmax over dimension 0, or over the whole tensor."


def _changed_buffer(before: nn.Module, after: nn.Module) -> str:
    earlier = dict(before.named_buffers())
    for name, buffer in after.named_buffers():
        if name not in earlier or not torch.equal(buffer, earlier[name]):
            return f" (the buffer {name!r})"
    return ""


@dataclass
class _Guarded:
    """A `forward` that gets a copy of its input, with a lone row twice if it cannot take one."""

    forward: Callable[[Tensor], Tensor]
    needs_two: bool

    def __call__(self, rows: Tensor) -> Tensor:
        if self.needs_two and len(rows) == 1:
            return self.forward(torch.cat([rows, rows]))[:1]
        return self.forward(rows.clone())


def _adapt(module: nn.Module, rows: Tensor, width: int, role: str) -> None:
    """Make up for two common habits: writing into the input, and squeezing a lone row away."""

    def require_width(count: int) -> None:
        if (found := run(module, rows[:count], role).shape[1]) != width:
            raise InputError(
                f"{role} has {width} outputs for {len(rows)} rows, and {found} for {count}. It "
                "must take batches of any size."
            )

    for count in 2, 3:
        require_width(count)
    try:
        require_width(1)
        needs_two = False
    except InputError:
        needs_two = True
    probe = rows.clone()
    with torch.no_grad():
        module(probe)
    if needs_two or probe._version or not torch.equal(probe, rows):
        # A wrapping module would rename the weights, and their names seed the directions.
        vars(module)["forward"] = _Guarded(module.forward, needs_two)
