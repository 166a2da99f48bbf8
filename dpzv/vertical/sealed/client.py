"""A client of the sealed protocol: it fits its own model, and sends each row's rounded scores.

`_send_scores` and `_Coder` are the only places where anything about a single row leaves.
"""

import logging
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpzv.data.dataset import Matrix, Preprocessing
from dpzv.data.split import Counts
from dpzv.errors import InputError, RunError
from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.directory import CheckpointStore, PartyFiles
from dpzv.runs.progress import Progress
from dpzv.runs.results import OwnImportance
from dpzv.runs.usage import measure_usage, party_device
from dpzv.transport import messages
from dpzv.transport.messages import Conversation, Message, ProtocolError
from dpzv.vertical.backbones import BackboneDataset
from dpzv.vertical.explanation import column_importance
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.protocol import ENCODER_FILE, ClientSide, Predictor
from dpzv.vertical.sealed.bfv import require_seal
from dpzv.vertical.sealed.packing import Layout, MalformedWords
from dpzv.vertical.sealed.queries import Directions, Queries, make_queries
from dpzv.vertical.sealed.scores import Scorer
from dpzv.vertical.sealed.spec import (
    MOST_REQUESTS,
    PROGRESS_STEPS,
    Caps,
    SealedManifest,
    SealedTrainingSpec,
    SumsHeader,
)
from dpzv.vertical.sealed.sums import EncryptedTargets, Request, unmask
from dpzv.vertical.spec import ClientManifest


@dataclass(frozen=True)
class _Pending:
    """A request that may have been answered. It is on disk before it is sent."""

    key: int
    directions: Directions
    request: Request


class SealedClient(ClientSide):
    manifest_type = SealedManifest

    # Once it is open:
    terms: SealedTrainingSpec
    scorer: Scorer
    codes: Tensor  # [rows, rounds so far × scores]. Once made, a code never changes.
    _layout: Layout | None = None  # of the request under way

    def make_offer(self, matrix: Matrix, preprocessing: Preprocessing, counts: Counts) -> Caps:
        dataset = self._dataset
        if isinstance(dataset, BackboneDataset) and dataset.tuned:
            raise InputError(f'client {self.name!r}: method "sealed" needs tune = "head"')
        if self._supplied.encoder(self._config, self.name) != "linear":
            raise InputError(
                f'client {self.name!r}: method "sealed" builds its own features from columns, '
                "pixels or a frozen backbone, and takes no other encoder"
            )
        if self._config.sealed.labels == "encrypted":
            require_seal()
        return Caps.of(self._config, self.name)

    def accept(self, answer: Message, counts: Counts) -> SealedTrainingSpec:
        terms = answer.parse(SealedTrainingSpec)
        terms.require_fit(self.name, self._config, counts)
        self._log.info("its model is fitted on %s rows", counts.train)
        self._log.info("the server will learn: %s", terms.learns({})[0])
        # The server cannot tell, so its report would not say so.
        if terms.labels == "encrypted" and self._config.privacy.insecure_noise_seed is not None:
            self._log.warning(
                "privacy.insecure_noise_seed makes the masks of client %r predictable, so the "
                "server can read its sums, and from them its columns",
                self.name,
            )
        return terms

    def new_record(self, manifest: ClientManifest, matrix: Matrix) -> dict[str, Any]:
        return {"enrolment": SealedManifest(**dict(manifest)).model_dump(), "own_module": False}

    def open(
        self, record: Mapping[str, Any], matrix: Matrix, store: CheckpointStore, new: bool
    ) -> None:
        manifest = SealedManifest.model_validate(record["enrolment"])
        self.terms, self._store, self._matrix = manifest.terms, store, torch.from_numpy(matrix)
        self.training_rows = self._matrix[: self.terms.counts.train]
        self._pending: _Pending | None = None
        self._requests = 0  # made in this round
        if new:
            self.scorer = Scorer.start(self.training_rows, manifest.preprocessing, self.terms.bits)
            self.codes = torch.empty(len(matrix), 0, dtype=torch.int32)
            self._save()
        else:
            self._restore()

    def limit(self, kind: str) -> int:
        if kind == messages.LABELS:
            return self.terms.counts.train
        if self._layout is None or kind not in (messages.TARGETS, messages.SUMS):
            return 0
        layout = self._layout
        shapes = (
            [layout.answer_shape]
            if kind == messages.SUMS
            else [layout.key_shape, layout.targets_shape]
        )
        return sum(torch.Size(shape).numel() for shape in shapes)

    def converse(self, welcome: Welcome) -> Conversation:
        terms = self.terms
        if welcome.next_step > self._round or (welcome.finished and self._round < terms.rounds):
            raise ProtocolError(
                f"the server holds more of the scores of client {self.name!r} than its folder "
                "does. Is that folder an older copy?"
            )
        if welcome.finished:
            return
        for round_ in range(welcome.next_step, terms.rounds):
            if round_ == self._round:
                encrypted = terms.labels == "encrypted"
                self._keep((yield from self._fit_sums() if encrypted else self._fit_labels()))
            yield from self._send_scores(round_)
        self._store.files.write_tensors(ENCODER_FILE, self.scorer.state_dict())
        backbone = isinstance(self._dataset, BackboneDataset)
        usage = measure_usage(
            party_device(self._config, self.name) if backbone else self._matrix.device
        )
        # In a simulation one user holds every table.
        usage = usage if self._local else usage.without_memory()
        yield Message(messages.FINAL, terms.rounds, usage.model_dump())

    def importance(self, preprocessing: Preprocessing) -> OwnImportance:
        basis, models = self.scorer.basis, self.scorer.models
        weights = (
            torch.stack([model.weights @ model.contrasts.T for model in models]).sum(0).float()
        )
        # Only differences between classes' logits count. For two, that is the log-odds.
        weights = weights.diff() if weights.shape[1] == 2 else weights - weights.mean(1, True)
        return column_importance(
            lambda rows: basis(rows) @ weights, self.training_rows, preprocessing, "logits"
        )

    def close(self, finished: bool) -> None:
        """Each change was saved when it was made."""

    def predictor(
        self, record: Mapping[str, Any], files: PartyFiles, stack: ExitStack
    ) -> Predictor:
        SealedManifest.model_validate(record["enrolment"]).terms.require_within(
            self.name, self._config
        )
        return _Coder(Scorer.restore(files.read_tensors(ENCODER_FILE)[0]))

    @property
    def _round(self) -> int:
        """The first that has not been fitted."""
        return len(self.scorer.models)

    @property
    def _log(self) -> logging.Logger:
        return logging.getLogger(f"dpzv.{self.name}")

    def _keep(self, scorer: Scorer) -> None:
        """The new round's codes are on disk before they leave, so no restart can send others."""
        new = scorer.codes(self._matrix)[:, self.codes.shape[1] :].int()
        self.scorer, self.codes = scorer, torch.cat([self.codes, new], dim=1)
        self._pending, self._requests = None, 0
        self._save()

    def _send_scores(self, round_: int) -> Conversation:
        codes = self.codes.split(self.terms.scores, dim=1)[round_]
        yield Message(messages.SCORES, round_, tensors=self.terms.pack(codes))

    def _fit_labels(self) -> Generator[Message, Message, Scorer]:
        terms, rows = self.terms, self.training_rows
        answer = yield Message(messages.LABELS)
        if not answer.tensors:
            return self._after_sums(self._queries(self._directions(0.0)), None, 0.0)
        labels = answer.floats("labels", (len(rows),))
        if not torch.isin(labels, torch.arange(terms.label_classes, dtype=labels.dtype)).all():
            raise ProtocolError(
                f"the server's labels must be whole numbers below {terms.label_classes}"
            )
        return self.scorer.after_labels(rows, terms.task, terms.scores, labels.long(), terms.keep)

    def _fit_sums(self) -> Generator[Message, Message, Scorer]:
        std = self.terms.sum_noise[self._round].std
        queries = self._queries(
            self._pending.directions if self._pending else self._directions(std)
        )
        self._layout = self.terms.layout(self._round, queries.integers.shape[1])
        try:
            sums = yield from self._ask_sums(queries, self._layout)
        except MalformedWords as error:
            raise ProtocolError(f"the server's words are malformed. {error}") from None
        return self._after_sums(queries, sums, std)

    def _ask_sums(
        self, queries: Queries, layout: Layout
    ) -> Generator[Message, Message, Tensor | None]:
        """The noisy sums [K, target columns], or None if a crash at the server lost them."""
        while True:
            if self._pending is None:
                header = SumsHeader(sums=layout.directions)
                answer = yield Message(messages.TARGETS, self._round, header.model_dump())
                if not answer.tensors:
                    return None
                yield from self._make_request(queries, layout, answer)
            assert self._pending is not None
            header = SumsHeader(sums=layout.directions, key=self._pending.key)
            tensors = {"request": torch.from_numpy(self._pending.request.words)}
            answer = yield Message(messages.SUMS, self._round, header.model_dump(), tensors)
            if answer.tensors:
                words = answer.words("answer", layout.answer_shape).numpy()
                return torch.from_numpy(unmask(words, self._pending.request.masks))
            if not answer.fields.get("new_key"):
                return None
            self._log.info("the server has a new key, so the sums are computed again")
            self._pending = None

    def _make_request(self, queries: Queries, layout: Layout, answer: Message) -> Conversation:
        """From the server's encrypted targets, with masks that no other request has."""
        if self._requests >= MOST_REQUESTS:
            raise RunError(
                f"the server has changed its key {self._requests} times in one round, and client "
                f"{self.name!r} sends it no more requests. Start a new run."
            )
        key, terms = answer.parse(SumsHeader).key, self.terms
        public_key = answer.words("key", layout.key_shape).numpy()
        words = answer.words("targets", layout.targets_shape).numpy()
        targets = EncryptedTargets(layout, terms.run, key, public_key, words)
        label = f"{self.name} {self._round} {self._requests}"
        random = SecretRandom(self._config.privacy.insecure_noise_seed, label)
        work, told = targets.request(queries.integers.numpy().__getitem__, random), 0
        try:
            while True:
                if (percent := int(next(work) * PROGRESS_STEPS)) > told:
                    told, step = percent, self._round * PROGRESS_STEPS + percent
                    self._report(
                        Progress(
                            "encrypted sums",
                            step // terms.rounds,
                            PROGRESS_STEPS,
                            terms.epsilon,
                            "per cent",
                        )
                    )
                    yield Message(messages.PROGRESS, step)
        except StopIteration as done:
            self._pending = _Pending(key, queries.directions, done.value)
        self._requests += 1
        self._save()

    def _directions(self, std: float) -> Directions:
        return self.scorer.directions(self.training_rows, self.terms.task, self.terms.scores, std)

    def _queries(self, directions: Directions) -> Queries:
        return make_queries(self.scorer.basis, self.training_rows, directions)

    def _after_sums(self, queries: Queries, sums: Tensor | None, std: float) -> Scorer:
        if sums is None:
            self._log.warning(
                "round %s was lost in a crash, so its scores say nothing", self._round + 1
            )
        task, scores = self.terms.task, self.terms.scores
        return self.scorer.after_sums(self.training_rows, task, scores, std, queries, sums)

    def _save(self) -> None:
        tensors = _prefixed("scorer", self.scorer.state_dict()) | {"codes": self.codes}
        if pending := self._pending:
            tensors |= _prefixed("directions", pending.directions.state_dict())
            for name, words in vars(pending.request).items():
                tensors[name] = torch.from_numpy(np.ascontiguousarray(words).view(np.int64))
        self._store.save(tensors, {"key": pending and pending.key, "requests": self._requests})

    def _restore(self) -> None:
        tensors, fields = self._store.read()
        self.scorer, self.codes = Scorer.restore(_under("scorer", tensors)), tensors["codes"]
        self._requests = fields["requests"]
        if fields["key"] is not None:
            request = Request(
                *(tensors[name].numpy().view(np.uint64) for name in ("words", "masks"))
            )
            directions = Directions.restore(_under("directions", tensors))
            self._pending = _Pending(fields["key"], directions, request)
        self._log.info("resuming with %s of %s rounds fitted", self._round, self.terms.rounds)


@dataclass(frozen=True)
class _Coder(Predictor):
    scorer: Scorer

    def compute(self, matrix: Matrix) -> Tensor:
        return self.scorer.codes(torch.from_numpy(matrix)).int()


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


CLIENT_SIDE = SealedClient
