"""The server of the sealed protocol. All that depends on labels leaves through `_release`.

The one exception is the targets under encryption, whose key never leaves this process's memory.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpzv.config import SERVER, Config
from dpzv.errors import InputError
from dpzv.models.custom import ModuleSource
from dpzv.privacy.mechanisms import GaussianMechanism, randomised_labels
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.directory import PartyFiles
from dpzv.runs.progress import Progress
from dpzv.runs.usage import Usage
from dpzv.transport import messages
from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.protocol import HEAD_FILE, ClientState, ServerSide
from dpzv.vertical.sealed import plan
from dpzv.vertical.sealed.bfv import require_seal
from dpzv.vertical.sealed.head import PrivateHead
from dpzv.vertical.sealed.packing import Layout, MalformedWords, most_request_words
from dpzv.vertical.sealed.self_training import self_train
from dpzv.vertical.sealed.spec import PROGRESS_STEPS, SealedServerSpec, SumsHeader, stream_name
from dpzv.vertical.sealed.sums import ServerKey, check_request
from dpzv.vertical.sealed.targets import integer_targets, target_columns, unit_labels
from dpzv.vertical.spec import HEAD, LABELS, AlignedRows

_HASH_WORDS = 4  # a request's SHA-256, which is logged in front of its answer


@dataclass
class SealedClientState(ClientState):
    rounds: int = 0  # whose scores have arrived
    progress: int = 0  # the step of its latest "progress" message


class SealedServer(ServerSide):
    spec_type = SealedServerSpec
    read_offer = staticmethod(plan.read_offer)
    derive_plan = staticmethod(plan.derive_plan)

    head: PrivateHead
    clients: dict[str, SealedClientState]

    @staticmethod
    def require_support(config: Config) -> None:
        if config.sealed.labels == "encrypted":
            require_seal()

    @staticmethod
    def device(config: Config) -> torch.device:
        return torch.device("cpu")

    @staticmethod
    def new_head(
        spec: SealedServerSpec, source: ModuleSource | None, device: torch.device
    ) -> PrivateHead:
        if source is not None:
            raise InputError('method "sealed" fits a head of its own, and takes no module for it')
        return PrivateHead(spec.task)

    @staticmethod
    def load_head(
        spec: SealedServerSpec, source: ModuleSource | None, files: PartyFiles
    ) -> nn.Module:
        return PrivateHead.restore(spec.task, files.read_tensors(HEAD_FILE)[0])

    def __init__(
        self,
        config: Config,
        spec: SealedServerSpec,
        rows: AlignedRows,
        head: nn.Module,
        releases: Releases,
    ) -> None:
        assert isinstance(head, PrivateHead)
        self.spec, self.terms, self.head, self.releases = spec, spec.terms, head, releases
        self._config = config
        self.metrics = []
        self.clients = {name: SealedClientState() for name in spec.offers}
        self.targets = spec.task.targets(torch.from_numpy(rows.labels[: spec.terms.counts.train]))
        self._own, self._preprocessing = (
            torch.from_numpy(rows.features),
            rows.alignment.preprocessing,
        )
        self._codes = {
            name: torch.empty(len(self._own), 0, dtype=torch.int32) for name in spec.offers
        }
        self._random = SecretRandom(config.privacy.insecure_noise_seed)
        # No stored counter is needed for a restart to have a new number.
        self._key_number = 2**52 + secrets.randbits(52)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {f"codes.{name}": codes for name, codes in self._codes.items()}
        tensors |= {f"head.{name}": tensor for name, tensor in self.head.state_dict().items()}
        return tensors, {"usage": {name: state.usage for name, state in self.clients.items()}}

    def restore(self, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
        for name, state in self.clients.items():
            self._codes[name] = tensors[f"codes.{name}"]
            state.rounds = self._codes[name].shape[1] // self.terms.scores
            state.usage = fields["usage"][name]
        head = {name[5:]: tensor for name, tensor in tensors.items() if name.startswith("head.")}
        self.head = PrivateHead.restore(self.spec.task, head)

    def welcome(self, client: str) -> Welcome:
        state = self.clients[client]
        asked = self.terms.labels == "encrypted" and self._charged(client, 0)
        return Welcome(matched=True, filled=asked, next_step=state.rounds, finished=state.finished)

    def limit(self, client: str, kind: str) -> int:
        terms = self.terms
        if kind == messages.SUMS and terms.labels == "encrypted":
            return most_request_words(terms.most_sums, target_columns(terms.task))
        return (
            terms.packed_bytes(terms.counts.total * terms.scores) if kind == messages.SCORES else 0
        )

    def handle(self, client: str, message: Message) -> Message | None:
        handlers: dict[str, Callable[[str, Message], Message | None]] = {
            messages.SCORES: self._store_scores,
            messages.FINAL: self._store_usage,
        }
        if self.terms.labels == "randomised":
            handlers[messages.LABELS] = self._send_labels
        else:
            handlers[messages.TARGETS] = self._send_targets
            handlers[messages.PROGRESS] = self._note_progress
            handlers[messages.SUMS] = self._answer_sums
        if message.kind not in handlers:
            raise ProtocolError("unknown kind of message")
        return handlers[message.kind](client, message)

    def progress(self) -> Progress:
        states = self.clients.values()
        if self.terms.labels == "randomised":
            return Progress("fitting", sum(s.rounds for s in states), len(states), None, "clients")
        done = sum(max(state.progress, state.rounds * PROGRESS_STEPS) for state in states)
        done //= len(states) * self.terms.rounds
        return Progress("encrypted sums", done, PROGRESS_STEPS, None, "per cent")

    def finish(self) -> None:
        self._fit_head(self.terms.rounds)
        if self._config.head.self_training:
            head, inputs = self.head, self._training_inputs(self.terms.rounds)
            student = self_train(head.logits, inputs, head.task, self._config.seed)
            self.head = PrivateHead(head.task, head.stages, student)

    @cached_property
    def inputs(self) -> Tensor:
        assert all(state.finished for state in self.clients.values())
        return self.spec.head_inputs(self._own, self._codes)

    def steps(self, party: str) -> tuple[int, int]:
        name, rounds = HEAD if party == SERVER else party, self.terms.rounds
        streams = [stream_name(name, round_) for round_ in range(rounds)]
        lost = sum(
            map(self.releases.lost, streams if self.terms.labels == "encrypted" else [LABELS])
        )
        return rounds - lost, lost

    def describe(self) -> dict[str, Any]:
        return self.terms.findings() | {"staleness": None}

    # Labels under randomised response

    def _send_labels(self, client: str, message: Message) -> Message:
        self._require_round(client, message)
        labels = self._randomised()
        tensors = {} if labels is None else {"labels": labels.float()}
        return Message(messages.LABELS, tensors=tensors)

    def _randomised(self) -> Tensor | None:
        """Every client and the head get the same draw. None if a crash lost it."""

        def draw() -> Tensor:
            labels, terms = self.targets, self.terms
            if not self.spec.task.classes:  # to an end of the range, with the right mean
                share = unit_labels(self.spec.task, labels)[:, 0]
                labels = (torch.from_numpy(self._random.uniform(len(labels))) < share).long()
            if terms.label_epsilon is None:
                return labels
            return randomised_labels(labels, terms.label_classes, terms.label_epsilon, self._random)

        labels = self._release(LABELS, draw)
        return None if labels is None else labels.long()

    # Sums under encryption

    def _send_targets(self, client: str, message: Message) -> Message | None:
        round_, layout = self._require_round(client, message), self._layout(message)
        if self._charged(client, round_):
            if self.releases.lost(stream_name(client, round_)):
                return Message(messages.TARGETS, round_)
            raise ProtocolError(
                f"the sums of round {round_ + 1} have been answered, and are answered only once. "
                "Is the client's folder an older copy?"
            )
        if any(state.rounds < round_ for state in self.clients.values()):
            return None
        self._fit_head(round_)
        if round_:
            targets = self.head.targets(self._training_inputs(round_), self.targets)
        else:
            targets = integer_targets(self.spec.task, self.targets)
        words = {"key": self._key.public_key, "targets": self._key.encrypt(layout, targets.numpy())}
        header = SumsHeader(sums=layout.directions, key=self._key_number)
        tensors = {name: torch.from_numpy(array) for name, array in words.items()}
        return Message(messages.TARGETS, round_, header.model_dump(), tensors)

    def _note_progress(self, client: str, message: Message) -> Message:
        state = self.clients[client]
        round_ = (message.step - 1) // PROGRESS_STEPS
        if not round_ == state.rounds < self.terms.rounds:
            raise ProtocolError(f"a 'progress' message at step {message.step} is outside the plan")
        state.progress = message.step
        return Message(messages.PROGRESS, message.step)

    def _answer_sums(self, client: str, message: Message) -> Message:
        round_, layout = self._require_round(client, message), self._layout(message)
        request, key = (
            message.words("request", layout.request_shape).numpy(),
            message.parse(SumsHeader).key,
        )
        try:
            check_request(layout, request)
        except MalformedWords as error:
            raise ProtocolError(str(error)) from None
        if not self._charged(client, round_) and key != self._key_number:
            return Message(messages.SUMS, round_, {"new_key": True})  # it costs nothing
        digest = hashlib.sha256(f"{key} {layout.directions} ".encode() + request.tobytes()).digest()
        hashed = np.frombuffer(digest, "<u8")

        def answer() -> Tensor:
            mechanism = GaussianMechanism(self.terms.sum_noise[round_], self._random)
            noisy = self._key.answer(layout, request, mechanism)
            return torch.from_numpy(np.concatenate([hashed, noisy.ravel()]))

        if (logged := self._release(stream_name(client, round_), answer)) is None:
            return Message(messages.SUMS, round_)
        if not np.array_equal(logged[:_HASH_WORDS].numpy(), hashed):
            raise ProtocolError(
                f"the sums of round {round_ + 1} have been answered for another request, and are "
                "answered only once"
            )
        words = logged[_HASH_WORDS:].view(layout.answer_shape)
        return Message(messages.SUMS, round_, tensors={"answer": words})

    @cached_property
    def _key(self) -> ServerKey:
        return ServerKey(self.terms.run, self._key_number)

    def _layout(self, message: Message) -> Layout:
        sums, most = message.parse(SumsHeader).sums, self.terms.most_sums
        if sums > most:
            raise ProtocolError(f"{sums} sums are asked for, and the plan allows {most} in a round")
        return self.terms.layout(message.step, sums)

    def _charged(self, client: str, round_: int) -> bool:
        return self.releases.next_index(stream_name(client, round_)) > 0

    # The clients' scores, and the private head

    def _store_scores(self, client: str, message: Message) -> Message:
        round_, state = self._require_round(client, message), self.clients[client]
        codes = self.terms.unpack(message, self.terms.counts.total, self.terms.scores)
        if round_ == state.rounds:
            self._codes[client] = torch.cat([self._codes[client], codes], dim=1)
            state.rounds, self.unsaved = round_ + 1, True
        elif not torch.equal(codes, self._codes[client].split(self.terms.scores, dim=1)[round_]):
            raise ProtocolError(
                f"other scores have arrived for round {round_ + 1}, and they cannot be replaced"
            )
        return Message(messages.SCORES, round_)

    def _store_usage(self, client: str, message: Message) -> Message:
        state, usage = self.clients[client], message.parse(Usage)
        if not message.step == state.rounds == self.terms.rounds:
            raise ProtocolError("a 'final' message must follow the last round's scores")
        if not state.finished:
            state.usage, self.unsaved = usage.model_dump(), True
        return Message(messages.FINAL, message.step)

    def _fit_head(self, rounds: int) -> None:
        """Each round's release comes once all the scores of that round are in."""
        task, preprocessing = self.spec.task, self._preprocessing
        while (round_ := len(self.head.stages)) < rounds:
            inputs = self._training_inputs(round_ + 1)
            codes = inputs.shape[1] - self._own.shape[1]
            if self.terms.labels == "encrypted":
                std, release = self.terms.head_noise[round_].std, self.head_release(round_)
                self.head = self.head.after_release(
                    inputs, preprocessing, codes, self.targets, std, release
                )
            elif (labels := self._randomised()) is not None:
                self.head = self.head.after_labels(
                    inputs, preprocessing, codes, labels, self.terms.keep
                )
            else:
                self.head = PrivateHead(task)
                return
            self.unsaved = True

    def head_release(self, round_: int) -> Callable[[Tensor], Tensor | None]:
        mechanism = GaussianMechanism(self.terms.head_noise[round_], self._random)

        def release(exact: Tensor) -> Tensor | None:
            noisy = self._release(stream_name(HEAD, round_), lambda: mechanism.bounded_sums(exact))
            # Logged sums are of no use to a restart whose arithmetic found other queries.
            fits = noisy is not None and noisy.numel() == exact.numel()
            return noisy.double().view_as(exact) if noisy is not None and fits else None

        return release

    def _training_inputs(self, rounds: int) -> Tensor:
        rows, width = self.terms.counts.train, rounds * self.terms.scores
        uploads = {name: codes[:rows, :width] for name, codes in self._codes.items()}
        return self.spec.head_inputs(self._own[:rows], uploads)

    # Both

    def _release(self, stream: str, compute: Callable[[], Tensor]) -> Tensor | None:
        """Each release is worth much, so its room is found first, and it is synced singly."""
        if not self.releases.next_index(stream):
            terms = self.terms
            words = _HASH_WORDS + terms.most_sums * target_columns(terms.task)
            self.releases.require_room(4 * terms.counts.train if stream == LABELS else 8 * words)
        value = self.releases.release(stream, 0, compute)
        self.releases.sync()
        return value

    def _require_round(self, client: str, message: Message) -> int:
        if message.step > min(self.clients[client].rounds, self.terms.rounds - 1):
            raise ProtocolError(
                f"a {message.kind!r} message for round {message.step + 1} is outside the plan"
            )
        return message.step


SERVER_SIDE = SealedServer
