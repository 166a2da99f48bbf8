"""A user's own method: the public base, and how the one client loop and server run it."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dpzv.config.methods import public_name
from dpzv.errors import InputError
from dpzv.models.custom import PROBE_ROWS, load_named, seeded, user_errors
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Learner, Link, Tuning, Upload
from dpzv.vertical.open.methods.dpzv import Dpzv
from dpzv.vertical.open.methods.vafl import FirstOrder, Vafl
from dpzv.zeroth.estimators import trainable

_TRIAL_WIDTH, _TRIAL_FEATURES = 3, 5


class Method(ABC):
    """The base of a method of your own. See docs/python.md.

    The client and the server each make one for their link. dpzv clips and noises what `answer`
    returns. Keep no state between steps, since none is stored for a resumed run.
    """

    by_row: ClassVar[bool] = False  # whether the reply has a noisy row for each row, and no sum
    directions: int = 16  # K, where `train.directions` is not set

    def __init__(self, width: int, directions: int, seed: int) -> None:
        """`width` is the embedding's, and `seed` is the run's public one."""
        self.width, self.directions, self.seed = width, directions, seed

    @property
    def differences(self) -> int:
        """How many numbers `upload` gives for a row."""
        return 0

    def upload(self, step: int, encoder: nn.Module, inputs: Tensor, secret: int) -> Tensor:
        """At the client: [rows, `differences`], which go up beside the embeddings.

        `secret` is a seed for this step, which the server does not know.
        """
        raise NotImplementedError("a method with `differences` needs `upload`")

    @abstractmethod
    def answer(self, step: int, gradients: Tensor, differences: Tensor | None) -> Tensor:
        """At the server: each row's term of the reply, from its loss's gradient [rows, width].

        It is [rows, `directions`], or [rows, width] if `by_row`. For ε to hold, row i must depend
        on no other row's gradient, and the gradients must go nowhere else.
        """

    @abstractmethod
    def gradient(
        self, step: int, encoder: nn.Module, inputs: Tensor, secret: int, reply: Tensor
    ) -> list[Tensor]:
        """At the client: a gradient for each of the encoder's parameters with `requires_grad`.

        `reply` is the noisy mean of the terms, or if `by_row` the noisy terms over their number.
        """


class _Adapter(FirstOrder):
    """The user's code may backpropagate, so it counts as first order, and ε covers labels only."""

    theirs: ClassVar[type[Method]]
    role: ClassVar[str]

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        with user_errors(f"{self.role} failed when called with (width, directions, seed)"):
            self.own = self.theirs(link.width, link.directions, link.seed)
            self._differences = self.own.differences
        if type(self._differences) is not int or not 0 <= self._differences < 2**20:
            raise InputError(f"{self.role}: `differences` must be a whole number from 0 to 2²⁰")

    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner:
        return _Learner(self, encoder, secret)

    def differences_shape(self, rows: int) -> tuple[int, ...] | None:
        return (rows, self._differences) if self._differences else None

    def reply_size(self, rows: int) -> int:
        return rows * self.link.width if self.own.by_row else self.link.directions

    def answer(
        self, step: int, gradients: Tensor, upload: Upload, mechanism: GaussianMechanism
    ) -> Tensor:
        release = mechanism.each_row if self.own.by_row else mechanism.sum
        return release(self.terms(step, gradients, upload.differences)) / len(gradients)

    def terms(self, step: int, gradients: Tensor, differences: Tensor | None) -> Tensor:
        with user_errors(f"{self.role} failed in `answer`"):
            terms = self.own.answer(step, gradients, differences)
        return self.checked(terms, (len(gradients), self.reply_size(1)), "answer")

    def checked(self, value: Any, shape: tuple[int, ...], function: str) -> Tensor:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape):
            got = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value)
            raise InputError(
                f"{self.role}: `{function}` must give floats of shape {list(shape)}, not {got}"
            )
        return value.float()


@dataclass(frozen=True)
class _Learner:
    method: _Adapter
    encoder: nn.Module
    secret: bytes

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        method = self.method
        with torch.no_grad():
            embeddings = self.encoder(inputs)
        if (shape := method.differences_shape(len(inputs))) is None:
            return embeddings, None
        with user_errors(f"{method.role} failed in `upload`"), torch.enable_grad():
            differences = method.own.upload(step, self.encoder, inputs, self._seed(step))
        return embeddings, method.checked(differences, shape, "upload").detach()

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        method, weights = self.method, trainable(self.encoder).values()
        reply = reply.view(len(inputs), -1) if method.own.by_row else reply
        with user_errors(f"{method.role} failed in `gradient`"), torch.enable_grad():
            found = list(method.own.gradient(step, self.encoder, inputs, self._seed(step), reply))
        if len(found) != len(weights):
            raise InputError(
                f"{method.role}: `gradient` must give {len(weights)} tensors, one for each "
                f"trainable parameter, not {len(found)}"
            )
        pairs = zip(found, weights, strict=True)
        return [method.checked(each, like.shape, "gradient").detach() for each, like in pairs]

    def _seed(self, step: int) -> int:
        return int.from_bytes(hashlib.sha256(self.secret + b" %d" % step).digest()[:7], "little")


def adapt(stated: str) -> type[_Adapter]:
    """Load "module:Class", and try one step of it on made-up rows."""
    name = f"method {public_name(stated)!r}"
    found = load_named(stated, "method")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{name} must be a subclass of dpzv.Method")
    if type(found.directions) is not int or not 0 < found.directions <= 1024:
        raise InputError(f"{name}: `directions` must be a whole number from 1 to 1,024")
    usual = (Vafl if found.by_row else Dpzv).tuning
    changes = {"directions": 1 if found.by_row else found.directions, "shifts": 0}

    class Adapted(_Adapter):
        theirs, role = found, name
        tuning = Tuning(replace(usual.weak, **changes), replace(usual.strong, **changes))

    _try(Adapted(Link("trial", _TRIAL_WIDTH, changes["directions"], "dense", 0)))
    return Adapted


def _try(method: _Adapter) -> None:
    """It catches mistakes, and is no proof against code written to evade it."""
    with seeded(0):
        learner = method.learner(nn.Linear(_TRIAL_FEATURES, _TRIAL_WIDTH), b"trial", 0.0)
        inputs = torch.randn(PROBE_ROWS, _TRIAL_FEATURES)
        differences = learner.upload(0, inputs)[1]
        learner.gradient(0, inputs, torch.randn(method.reply_size(PROBE_ROWS)))
        gradients, others = torch.randn(2, PROBE_ROWS, _TRIAL_WIDTH)

    def terms(changed: list[int]) -> Tensor:
        given = gradients.clone()
        given[changed] = 100 * others[changed]
        with seeded(0):
            return method.terms(0, given, differences)

    for row in range(PROBE_ROWS):
        same = torch.isclose(terms([]), terms([row]), equal_nan=True).all(1)
        if not same[torch.arange(PROBE_ROWS) != row].all():
            raise InputError(
                f"{method.role}: in `answer`, one row's gradient changes another row's term, which "
                "would void the privacy guarantee. Return a term for each row: dpzv sums them."
            )
