"""A user's encoder or head, tried on random rows as training will use it.

No real row enters, so whether a party goes on says nothing about its data.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.models.custom import (
    PROBE_ROWS,
    copy_module,
    run,
    same,
    seeded,
    user_errors,
    with_noisy_weights,
)
from dpzv.models.heads import row_gradients
from dpzv.models.task import Loss
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Link
from dpzv.vertical.open.methods.vafl import FirstOrder
from dpzv.vertical.open.spec import OpenServerSpec
from dpzv.zeroth.estimators import trainable

_RANDOM = (
    "gives different outputs for the same rows, since it draws random numbers even in evaluation "
    "mode. Use nn.Dropout, or pass training=self.training to functional.dropout, and add no noise"
)
_SCRIPTED = "is compiled with TorchScript, whose weights cannot be swapped. Pass the plain module"
# Of the largest output. Normalising a single number leaves rounding errors of about a tenth of it.
_NEGLIGIBLE = 1e-3


def try_encoder(
    encoder: nn.Module, inputs: int, method: str | None, device: torch.device, client: str
) -> None:
    """Refuse an encoder that `method` cannot train, and warn of what spoils its scores.

    With no method, the server will choose between "dpzv" and "frozen". An encoder that suits only
    the second loses `requires_grad`, which settles that choice.
    """
    role, warn = f"the encoder of client {client!r}", logging.getLogger(f"dpzv.{client}").warning
    with seeded(0):
        rows = torch.randn(PROBE_ROWS, inputs)
        random = _is_random(encoder, rows, role)
        _require_storable(encoder, role)
        run(copy_module(encoder, role).to(device), rows.to(device), f"{role}, on {device},")
        trains = bool(trainable(encoder) and method_class(method or "dpzv").trains_encoders())
        gradients = None
        if trains:
            try:
                gradients = _encoder_step(encoder, rows.to(device), method or "dpzv", random, role)
            except InputError as error:
                if method:
                    raise
                warn("%s It stays at its start, so no encoder is trained.", error)
                for weight in encoder.parameters():
                    weight.requires_grad_(False)
                trains = False
        if random:
            warn("%s %s. Until then, scores change from call to call.", role, _RANDOM)
        else:
            _inspect(encoder, rows, gradients, trains and method is not None, role, warn)


def try_head(head: nn.Module, spec: OpenServerSpec, device: torch.device) -> None:
    """The same for a head, whose per-row gradients every method needs."""
    role, warn = "the head", logging.getLogger("dpzv.server").warning
    with seeded(0):
        rows = torch.randn(PROBE_ROWS, spec.head_width)
        if _is_random(head, rows, role):
            raise InputError(f"{role} {_RANDOM}.")
        if isinstance(head, torch.jit.ScriptModule):
            raise InputError(f"{role} {_SCRIPTED}.")
        _require_storable(head, role)
        trial, inputs = with_noisy_weights(head, role).to(device), rows.to(device)
        run(trial, inputs, f"{role}, on {device},")
        targets = spec.task.targets(torch.zeros(len(rows))).to(device)
        each = row_gradients(trial, Loss(spec.task, device))
        remedy = (
            "Leave out recurrent layers, .item(), NumPy, branches on a tensor's values and writes "
            "to buffers, or use the built-in head."
        )
        with user_errors(
            f"{role} fails under torch.func.vmap, which gives per-row gradients", remedy
        ):
            if spec.terms.plan.schedule.steps:
                each.by_inputs(inputs, targets)
            gradients = None
            if method_class(spec.terms.method).head_estimator(trial, 0) is None:
                layers = next(each.by_weights(inputs, targets, torch.ones_like(targets).bool()))
                gradients = [gradient for _, gradient in layers]
        _inspect(head, rows, gradients, True, role, warn)


def _is_random(module: nn.Module, rows: Tensor, role: str) -> bool:
    trial = with_noisy_weights(module, role)
    first, *others = (run(trial, rows, role, seed=seed) for seed in range(4))
    return not all(same(first, other) for other in others)


def _require_storable(module: nn.Module, role: str) -> None:
    from safetensors.torch import save

    remedy = "Its state_dict() must hold dense tensors only."
    with user_errors(f"{role} cannot be saved", remedy):
        state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"{role} cannot be saved: its state {name!r} is a {type(value).__name__}. {remedy}"
            )
        with user_errors(f"{role} cannot be saved, because of its state {name!r}", remedy):
            save({name: value.detach().contiguous().clone()})


def _encoder_step(
    encoder: nn.Module, rows: Tensor, name: str, random: bool, role: str
) -> list[Tensor]:
    """What one step of the method learns about the weights: differences, or gradients."""
    method, problem = method_class(name), f"method {name!r} cannot train {role}"
    if issubclass(method, FirstOrder):
        problem += ", as backpropagation through it fails"
        remedy = (
            "Leave out detach(), no_grad(), NumPy and in-place changes of a layer's output, or use "
            'method "dpzv", which needs no gradients.'
        )
    elif random:
        raise InputError(f"{problem}: it {_RANDOM}.")
    elif isinstance(encoder, torch.jit.ScriptModule):
        raise InputError(f"{problem}: it {_SCRIPTED}.")
    else:
        problem += ", as it fails with perturbed weights under torch.func.functional_call"
        remedy = "Read its weights as attributes in forward(), and do not change them there."
    trial = with_noisy_weights(encoder, role).to(rows.device)
    side = method(Link("trial", run(trial, rows, role).shape[1], 2, shape="dense", seed=0))
    with user_errors(problem, remedy):
        learner = side.learner(trial, b"trial", 1e-3)
        differences = learner.upload(0, rows)[1]
        reply = torch.randn(side.reply_size(len(rows))).to(rows.device)
        gradients = learner.gradient(0, rows, reply)
    return gradients if differences is None else [differences]


def _inspect(
    module: nn.Module,
    rows: Tensor,
    gradients: list[Tensor] | None,
    trains: bool,
    role: str,
    warn: Callable[..., None],
) -> None:
    """Warn of the first thing that lets a module run, but not learn."""
    trial = with_noisy_weights(module, role)
    start, later = run(module, rows, role), run(trial, rows, role)
    # The last rows alone, and backwards: another batch size, and other places in the batch.
    moved = run(trial, rows.flip(0)[:5], role) - later.flip(0)[:5]
    if not start.isfinite().all():
        warn(
            "%s gives NaN or infinity for ordinary inputs, and such rows count as nothing. Its "
            "inputs can be negative or zero: check logarithms, roots and divisions.",
            role,
        )
    elif moved.abs().max() > 10 * _NEGLIGIBLE * later.abs().max():
        warn(
            "a row's output from %s depends on the size of the batch or on the row's place in it, "
            "so scores will change with the other rows that are scored.",
            role,
        )
    elif _is_constant(start) and _is_constant(later):
        warn(
            "the output of %s does not depend on its input, so nothing can be learnt through it. "
            "A GroupNorm with one channel in each group, or a LayerNorm or softmax over one "
            "number, erases the input.",
            role,
        )
    elif _is_constant(start) and not trains:
        warn(
            "the output of %s does not depend on its input until it is trained. Start no layer "
            'at zero, or set a `method` that trains it, such as "dpzv".',
            role,
        )
    elif gradients is not None and not any(gradient.any() for gradient in gradients):
        warn(
            "the output of %s does not follow small changes of its trainable weights, so training "
            "cannot improve it. Look for detach(), no_grad(), rounding or unused weights.",
            role,
        )


def _is_constant(outputs: Tensor) -> bool:
    return bool((outputs - outputs[0]).abs().max() <= _NEGLIGIBLE * outputs.abs().max())
