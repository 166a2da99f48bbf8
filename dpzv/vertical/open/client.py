"""The one client loop, for every method and every way to launch."""

import hashlib
import logging
import secrets
import time
from collections.abc import Generator
from typing import Protocol

import torch
from torch import Tensor, nn

from dpzv.config import Config
from dpzv.config.settings import shared_settings
from dpzv.data.dataset import Matrix, PartyDataset, Preprocessing, Rows
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.deep import DeepEncoder
from dpzv.models.encoders import LinearEncoder
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy.schedule import fingerprint
from dpzv.record import Record
from dpzv.runs.usage import Usage
from dpzv.transport import messages
from dpzv.transport.messages import Conversation, Message, ProtocolError
from dpzv.vertical.handshake import Hello, Welcome, greet
from dpzv.vertical.matching import send_keys
from dpzv.vertical.open.encoder import EncoderSpec, initialise
from dpzv.vertical.open.optimisers import Optimiser, make_optimiser
from dpzv.vertical.open.spec import EncoderInfo, TrainingSpec
from dpzv.vertical.open.upload_noise import UploadNoise, require_separate_uploads
from dpzv.zeroth.estimators import trainable


class ClientManifest(Record):
    """All that a client fixes once. With the server's replies it determines the encoder."""

    terms: TrainingSpec
    offer: EncoderInfo
    preprocessing: Preprocessing
    digest: str
    secret: str
    scale: float


class Journal(Protocol):
    """Where a client keeps what must outlive its process."""

    def begin(self, training: "Training", keys: list[str]) -> None: ...
    def stepped(self, training: "Training", reply: Tensor | None) -> None: ...
    def trained(self, training: "Training") -> Usage: ...
    def finished(self) -> None: ...


class Training:
    """A client's encoder, its rows [rows, features] in split order, and its place in the run."""

    def __init__(
        self,
        name: str,
        enrolment: ClientManifest,
        encoder: nn.Module,
        features: Tensor,
        smoothing: float,
        optimizer: str | None = None,
    ) -> None:
        self.enrolment, self.terms = enrolment, enrolment.terms
        self.encoder = encoder
        self.features = features
        self.method = self.terms.method_for(name, enrolment.offer)
        self.noise: UploadNoise | None = None
        self.step = 0
        self.consistent = True  # false while the weights are ahead of `step`
        steps = self.terms.plan.schedule.steps
        self.descent: Optimiser | None = None
        if steps:
            self.learner = self.method.learner(encoder, bytes.fromhex(enrolment.secret), smoothing)
            reach = self.terms.rate * enrolment.scale
            usual = "adamw" if isinstance(encoder, DeepEncoder) else "sgd"
            adamw = self.method.backpropagates and (optimizer or usual) == "adamw"
            self.descent = make_optimiser(encoder, self.learner, adamw, reach, steps)

    def inputs(self) -> Tensor:
        rows = torch.from_numpy(self.terms.plan.schedule.batch(self.step))
        return self.features.index_select(0, rows.to(self.features.device))

    def advance(self, inputs: Tensor, reply: Tensor | None) -> None:
        """Apply the reply of the current step. A step that a crash lost has none."""
        self.consistent = False
        if reply is not None and self.descent is not None:
            gradient = self.learner.gradient(self.step, inputs, reply.to(inputs.device))
            self.descent.step(self.step, gradient)
        self.step += 1
        self.consistent = True


class Client:
    """Without a `journal` it only checks: it stops once the terms are known.

    `local` says that this is a simulation, in which the secret seed derives from `seed`.
    """

    def __init__(
        self,
        config: Config,
        dataset: PartyDataset,
        spec: EncoderSpec,
        device: torch.device,
        local: bool,
        journal: Journal | None,
    ) -> None:
        self.name = dataset.party
        self.training: Training | None = None
        self.enrolment: ClientManifest | None = None
        self._config = config
        self.dataset = dataset
        self._spec = spec
        self._device = device
        self._local = local
        self._journal = journal
        self._delay = config.client(self.name).delay
        self._log = logging.getLogger(f"dpzv.{self.name}")

    def resume(self, enrolment: ClientManifest, keys: list[str]) -> Training:
        """The encoder is at its random start; the caller loads its checkpoint."""
        rows = self.dataset.locate(keys)
        digest = self.dataset.digest(enrolment.preprocessing, rows)
        if (rows < 0).any() or digest != enrolment.digest:
            raise InputError(
                f"the data of client {self.name!r} is not what this run began with. Restore the "
                "file, or start a new run."
            )
        matrix = self.dataset.encode(enrolment.preprocessing, rows)
        return self._enrol(enrolment, self._spec.build(matrix.shape[1])[0], matrix)

    def limit(self, kind: str) -> int:
        if kind == messages.STEP and self.training:
            return self.training.method.reply_size(self.training.terms.plan.schedule.largest_batch)
        return messages.id_answer_limit(kind, self.dataset.keys)

    def converse(self) -> Conversation:
        welcome = yield from greet(
            Hello(
                purpose="train" if self._journal else "check",
                settings=shared_settings(self._config, self.name, self._local),
                run=self.training.terms.run if self.training else None,
            )
        )
        if self.training is None:
            yield from self._join(welcome)
        if self.training is not None and self._journal is not None:
            steps = self.training.terms.plan.schedule.steps
            if welcome.next_step > steps:
                raise ProtocolError(f"the server is at step {welcome.next_step} of {steps}")
            if welcome.finished and self.training.step < steps:
                raise ProtocolError(
                    f"the server holds client {self.name!r} for finished, but it has applied "
                    f"{self.training.step} of {steps} steps. Is its folder an older copy?"
                )
            if not welcome.finished:
                yield from self._train(self.training, self._journal, welcome)
            self._journal.finished()
        yield Message(messages.BYE)

    def _join(self, welcome: Welcome) -> Conversation:
        if not welcome.matched:
            yield from send_keys(self.dataset.keys, self._config.matches_privately(self._local))
        answer = yield Message(messages.ROWS)
        keys, counts = answer.keys(), answer.parse(Counts)
        if len(keys) != counts.total or not counts.train:
            raise ProtocolError("the server's counts of rows do not fit the IDs that it sent")
        rows = self.dataset.locate(keys)
        if (rows < 0).any():
            raise InputError(
                f"client {self.name!r} lacks rows that the server has matched with it. If its file "
                "changed, restore it, or start the server anew."
            )
        self._log.info("%s of its %s rows are common to all", len(rows), len(self.dataset.keys))
        preprocessing, matrix = self._encode(rows, counts)
        encoder, width = self._spec.prepare(
            self._config, counts, matrix.shape[1], preprocessing.fitted, self._device
        )
        linear = isinstance(encoder, LinearEncoder)
        init = self._config.model.init
        if init == "pca" and not (linear or isinstance(encoder, DeepEncoder)):
            raise InputError(f'client {self.name!r}: model.init = "pca" needs the linear encoder')
        pca = init == "pca" or (init is None and linear and preprocessing.fitted)
        offer = EncoderInfo(
            width=width,
            columns=self.dataset.raw_width(preprocessing),
            features=matrix.shape[1],
            per_unit=linear and self._config.train.direction_shape == "unit",
            trainable=bool(trainable(encoder)),
            fitted=pca or preprocessing.fitted,
            upload_noise=self._config.upload.epsilon < float("inf"),
        )
        if offer.upload_noise:  # before the offer, on which the server reserves its budget
            require_separate_uploads(offer.fitted, self._config.method)
        terms = (yield Message(messages.OFFER, fields=offer.model_dump())).parse(TrainingSpec)
        terms.require_fit(self.name, self._config, counts)
        start_rows = counts.train if self._journal else 1  # a check needs no real start
        self.enrolment = ClientManifest(
            terms=terms,
            offer=offer,
            preprocessing=preprocessing,
            digest=self.dataset.digest(preprocessing, rows),
            secret=self._secret(),
            scale=initialise(encoder, matrix[:start_rows], pca, terms.start_gain),
        )
        if self._journal is not None:
            self._journal.begin(self._enrol(self.enrolment, encoder, matrix), keys)

    def _encode(self, rows: Rows, counts: Counts) -> tuple[Preprocessing, Matrix]:
        self.dataset.expect(rows)
        preprocessing = self.dataset.fit(rows[: counts.train])
        matrix = self.dataset.encode(preprocessing, rows)
        for notice in self.dataset.notices:
            self._log.warning("%s", notice)
        if not matrix.shape[1]:
            raise InputError(f"client {self.name!r} has no usable column besides its ID")
        return preprocessing, matrix

    def _secret(self) -> str:
        if self._local:
            source = f"directions {self._config.seed} {self.name}"
            return hashlib.sha256(source.encode()).hexdigest()
        return secrets.token_hex(32)

    def _enrol(self, enrolment: ClientManifest, encoder: nn.Module, matrix: Matrix) -> Training:
        self.dataset.release()
        features, train = torch.from_numpy(matrix), self._config.train
        if isinstance(encoder, DeepEncoder):
            features = encoder.with_prefixes(features)
        encoder, features = encoder.to(self._device), features.to(self._device)
        self.enrolment = enrolment
        self.training = Training(
            self.name, enrolment, encoder, features, train.smoothing, train.optimizer
        )
        return self.training

    def _train(self, training: Training, journal: Journal, welcome: Welcome) -> Conversation:
        terms, counts = training.terms, training.terms.counts
        if welcome.next_step < training.step:
            raise InputError(
                f"client {self.name!r} has applied {training.step} steps, but the server's ledger "
                f"knows of {welcome.next_step}: the server's folder is an older copy."
            )
        if terms.plan.schedule.steps and not welcome.filled:
            yield self._embed(training, messages.FILL, 0, slice(counts.train))
        while (step := training.step) < terms.plan.schedule.steps:
            fresh = step >= welcome.next_step
            if fresh and step in terms.evaluations and terms.evaluated_rows:
                rows = slice(counts.train, counts.train + terms.evaluated_rows)
                yield self._embed(training, messages.EVALUATE, step, rows)
            inputs = training.inputs()
            reply = yield from self._exchange(training, inputs, fresh)
            training.advance(inputs, reply)
            journal.stepped(training, reply)
        yield self._embed(training, messages.HOLDOUT, step, slice(counts.train, None))
        final = self._embed(training, messages.FINAL, step, slice(counts.train))
        usage = journal.trained(training).model_dump()
        yield Message(final.kind, step, usage, final.tensors, final.precision)

    def _exchange(
        self, training: Training, inputs: Tensor, fresh: bool
    ) -> Generator[Message, Message, Tensor | None]:
        """A step that the server has behind it needs no upload: its reply comes from the log."""
        step = training.step
        request = Message(messages.STEP, step)
        if fresh:
            if self._delay:
                time.sleep(self._delay)
            embeddings, differences = training.learner.upload(step, inputs)
            if training.noise is not None:
                embeddings, differences = training.noise.step(step, embeddings, differences)
            tensors = {"embeddings": embeddings}
            if differences is not None:
                tensors["differences"] = differences
            batch = fingerprint(training.terms.plan.schedule.batch(step))
            request = Message(
                messages.STEP, step, {"batch": batch}, tensors, self._config.train.codec
            )
        answer = yield request
        if not answer.tensors:
            return None
        reply = answer.floats("reply", (training.method.reply_size(len(inputs)),))
        return reply.nan_to_num(0.0, 0.0, 0.0)

    def _embed(self, training: Training, kind: str, step: int, rows: slice) -> Message:
        embeddings = apply_in_chunks(training.encoder, training.features[rows])
        if training.noise is not None:
            embeddings = training.noise.rows(kind, step, embeddings)
        # Held-out rows go at full precision, so that scores match later predictions.
        precision = "fp32" if kind == messages.HOLDOUT else self._config.train.codec
        return Message(kind, step, tensors={"embeddings": embeddings}, precision=precision)
