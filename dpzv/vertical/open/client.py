"""A client of the open protocol: it uploads embeddings, and moves its encoder by the replies."""

import hashlib
import logging
import math
import secrets
import time
import zlib
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dpzv import storage
from dpzv.data.dataset import Matrix, Preprocessing
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.deep import DeepEncoder, tuned_state
from dpzv.models.devices import stored_for, streamed
from dpzv.models.encoders import LinearEncoder
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy.schedule import fingerprint
from dpzv.runs.directory import CheckpointStore, Folder, PartyFiles
from dpzv.runs.results import OwnImportance
from dpzv.runs.usage import Usage, measure_usage, party_device
from dpzv.transport import messages
from dpzv.transport.messages import Conversation, Message, ProtocolError
from dpzv.vertical.explanation import column_importance
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.open.codecs import Codec
from dpzv.vertical.open.encoder import EncoderSpec, encoder_spec, initialise, load_weights
from dpzv.vertical.open.methods import load_method
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.vertical.open.optimisers import Optimiser, make_optimiser
from dpzv.vertical.open.spec import SHARED_DIRECTIONS, EncoderInfo, OpenManifest, OpenTrainingSpec
from dpzv.vertical.open.upload_noise import (
    UploadNoise,
    UploadPlan,
    plan_uploads,
    require_separate_uploads,
)
from dpzv.vertical.protocol import ENCODER_FILE, ClientSide, Predictor
from dpzv.vertical.spec import ClientManifest
from dpzv.zeroth.estimators import trainable

APPLIED_FILE = "applied.log"


class Training:
    """A client's encoder, its rows [rows, features] in split order, and its place in the run."""

    def __init__(
        self,
        name: str,
        manifest: OpenManifest,
        encoder: nn.Module,
        features: Tensor,
        smoothing: float,
        optimizer: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.manifest, self.terms = manifest, manifest.terms
        self.encoder = encoder
        self.features = features
        self.device = device or features.device  # the encoder's; rows that do not fit stay off it
        self.method = self.terms.method_for(name, manifest.offer)
        self.noise: UploadNoise | None = None
        self.step = 0
        self.consistent = True  # false while the weights are ahead of `step`
        self.optimiser: Optimiser | None = None
        if steps := self.terms.plan.schedule.steps:
            self.learner = self.method.learner(encoder, bytes.fromhex(manifest.secret), smoothing)
            adamw = self.method.optimiser(encoder, optimizer) == "adamw"
            learning_rate = self.terms.learning_rate * manifest.scale
            self.optimiser = make_optimiser(encoder, self.learner, adamw, learning_rate, steps)

    def inputs(self) -> Tensor:
        rows = torch.from_numpy(self.terms.plan.schedule.batch(self.step))
        return self.features.index_select(0, rows.to(self.features.device)).to(self.device)

    def advance(self, inputs: Tensor, reply: Tensor | None) -> None:
        """Apply the reply of the current step. A step that a crash lost has none."""
        self.consistent = False
        if reply is not None and self.optimiser is not None:
            gradient = self.learner.gradient(self.step, inputs, reply.to(inputs.device))
            self.optimiser.step(self.step, gradient)
        self.step += 1
        self.consistent = True

    def save(self, store: CheckpointStore) -> None:
        fields = {"step": self.step} | ({"updates": self.optimiser.count} if self.optimiser else {})
        store.save(self._state(), fields)

    def restore(self, store: CheckpointStore) -> None:
        fields = store.load_into(self._state())
        if self.optimiser is not None:
            self.optimiser.count = fields["updates"]
        self.step = fields["step"]

    def _state(self) -> dict[str, Tensor]:
        tensors = {f"encoder.{name}": t for name, t in tuned_state(self.encoder).items()}
        if self.optimiser is not None:
            tensors |= {f"descent.{name}": t for name, t in self.optimiser.state.items()}
        return tensors


class OpenClient(ClientSide):
    manifest_type = OpenManifest

    training: Training  # once it is open
    _files: ExitStack | None = None

    def make_offer(
        self, matrix: Matrix, preprocessing: Preprocessing, counts: Counts
    ) -> EncoderInfo:
        load_method(self._config.method)
        config, features, fitted = self._config, matrix.shape[1], preprocessing.fitted
        self._encoder, width = self._spec.prepare(config, counts, features, fitted, self._device)
        linear, init = isinstance(self._encoder, LinearEncoder), config.model.init
        if init == "pca" and not (linear or isinstance(self._encoder, DeepEncoder)):
            raise InputError(f'client {self.name!r}: model.init = "pca" needs the linear encoder')
        self._pca = init == "pca" or (init is None and linear and fitted)
        self._offer = EncoderInfo(
            width=width,
            columns=self._dataset.raw_width(preprocessing),
            features=features,
            per_unit=linear and config.train.direction_shape != "dense",
            trainable=bool(trainable(self._encoder)),
            fitted=self._pca or fitted,
            upload_noise=math.isfinite(config.upload.epsilon),
        )
        if self._offer.upload_noise:
            require_separate_uploads(self._offer.fitted, config.method)
        return self._offer

    @property
    def extensions(self) -> tuple[str, ...]:
        shape = self._config.train.direction_shape
        return (SHARED_DIRECTIONS,) if shape in (None, "shared") else ()

    def accept(self, answer: Message, counts: Counts) -> OpenTrainingSpec:
        terms = answer.parse(OpenTrainingSpec)
        terms.require_fit(self.name, self._config, counts)
        ours = terms.count_differences(self.name, self._offer)
        if terms.differences.get(self.name, ours) != ours:
            raise InputError(
                f"method {terms.method!r} has {ours} differences at client {self.name!r}, and "
                f"{terms.differences[self.name]} at the server. Give both the same code."
            )
        # In a simulation one user holds every table, and the summary says the same.
        if terms.reveals_columns(self.name, self._offer) and not self._local:
            self._log.warning(
                "under method %r the server sees uploads in the clear, and they can reveal the "
                'columns of client %r. With method = "sealed" it would get a few bits a row.',
                terms.method,
                self.name,
            )
        return terms

    def new_record(self, manifest: ClientManifest, matrix: Matrix) -> dict[str, Any]:
        terms, upload, plan = manifest.terms, self._config.upload, None
        assert isinstance(terms, OpenTrainingSpec)
        scale = initialise(self._encoder, matrix[: terms.counts.train], self._pca, terms.start_gain)
        gain = self._backbone_gain(terms)
        whole = OpenManifest(
            **dict(manifest), secret=self._secret(), scale=scale, backbone_gain=gain
        )
        if self._offer.upload_noise:
            plan = plan_uploads(terms, self._offer, **upload.model_dump()).model_dump()
        own_module = self.name in self._supplied.modules
        return {"enrolment": whole.model_dump(), "upload": plan, "own_module": own_module}

    def open(
        self, record: Mapping[str, Any], matrix: Matrix, store: CheckpointStore, new: bool
    ) -> None:
        if not new:
            load_method(self._config.method)
        manifest, train = OpenManifest.model_validate(record["enrolment"]), self._config.train
        encoder = self._encoder if new else self._spec.build(matrix.shape[1])[0]
        features = torch.from_numpy(matrix)
        if isinstance(encoder, DeepEncoder):
            encoder.gain = manifest.backbone_gain
            features = encoder.with_prefixes(features)
        encoder, features = encoder.to(self._device), stored_for(self._device, features)
        training = Training(
            self.name, manifest, encoder, features, train.smoothing, train.optimizer, self._device
        )
        applied = store.files.path / APPLIED_FILE
        with ExitStack() as files:
            training.noise = self._open_noise(record, manifest, store.files, files, new)
            if new:
                storage.write_bytes(applied, b"dpzv applied %d\n" % storage.FORMAT_VERSION)
                training.save(store)
            else:
                training.restore(store)
                self._log.info("resuming at step %s", training.step)
            self._applied = files.enter_context(closing(storage.Lines(applied)))
            self.training, self._store, self._files = training, store, files.pop_all()

    def limit(self, kind: str) -> int:
        largest = self.training.terms.plan.schedule.largest_batch
        return self.training.method.reply_size(largest) if kind == messages.STEP else 0

    def converse(self, welcome: Welcome) -> Conversation:
        training, terms = self.training, self.training.terms
        counts, steps = terms.counts, terms.plan.schedule.steps
        self._require_in_step(welcome)
        if welcome.finished:
            return
        if steps and not welcome.filled:
            yield self._embed(messages.FILL, 0, slice(counts.train))
        while (step := training.step) < steps:
            fresh = step >= welcome.next_step
            if fresh and step in terms.evaluations and terms.evaluated_rows:
                rows = slice(counts.train, counts.train + terms.evaluated_rows)
                yield self._embed(messages.EVALUATE, step, rows)
            inputs = training.inputs()
            reply = yield from self._exchange(inputs, fresh)
            training.advance(inputs, reply)
            seen = "skipped" if reply is None else f"{zlib.crc32(reply.numpy().tobytes()):08x}"
            self._applied.write(f"{step} {seen}")
            if self._store.due:
                training.save(self._store)
                self._log.info("step %s of %s", training.step, steps)
        yield self._embed(messages.HOLDOUT, step, slice(counts.train, None))
        final = self._embed(messages.FINAL, step, slice(counts.train))
        usage = self.save_encoder().model_dump()
        yield Message(final.kind, step, usage, final.tensors, final.precision)

    def importance(self, preprocessing: Preprocessing) -> OwnImportance | None:
        training = self.training
        if isinstance(training.encoder, DeepEncoder):  # a pass for each column could take hours
            return None
        rows = training.features[: training.terms.counts.train]
        return column_importance(training.encoder, rows, preprocessing, "embeddings")

    def save_encoder(self) -> Usage:
        """Returns what this client may tell the server about its process."""
        training = self.training
        training.save(self._store)
        self._store.files.write_tensors(ENCODER_FILE, tuned_state(training.encoder))
        usage = measure_usage(training.device)
        if training.noise is None:
            return usage
        usage = usage.without_memory()
        if self._config.privacy.insecure_noise_seed is not None:
            return usage
        plan = training.noise.plan
        return usage.model_copy(update={"upload_epsilon": plan.epsilon, "upload_delta": plan.delta})

    def close(self, finished: bool) -> None:
        if self._files is not None:
            with self._files:
                if self.training.consistent and not finished:
                    self.training.save(self._store)

    def predictor(
        self, record: Mapping[str, Any], files: PartyFiles, stack: ExitStack
    ) -> Predictor:
        manifest = OpenManifest.model_validate(record["enrolment"])
        encoder = self._spec.build(manifest.offer.features)[0]
        load_weights(encoder, files, ENCODER_FILE)
        if record["upload"]:  # its ledger is about to be charged, so it needs the folder's lock
            stack.enter_context(Folder(files.out, self.name, resume=True))
        if noise := self._open_noise(record, manifest, files, stack, new=False):
            noise.next_prediction()
        return _Embedder(encoder.to(self._device), self._device, noise)

    @cached_property
    def _spec(self) -> EncoderSpec:
        return encoder_spec(self._config, self._supplied, self._dataset)

    @cached_property
    def _device(self) -> torch.device:
        return party_device(self._config, self.name)

    @property
    def _log(self) -> logging.Logger:
        return logging.getLogger(f"dpzv.{self.name}")

    def _secret(self) -> str:
        if self._local:
            source = f"directions {self._config.seed} {self.name}"
            return hashlib.sha256(source.encode()).hexdigest()
        return secrets.token_hex(32)

    def _backbone_gain(self, terms: OpenTrainingSpec) -> float:
        if not (isinstance(self._encoder, DeepEncoder) and terms.plan.schedule.steps):
            return 1.0
        method = terms.method_for(self.name, self._offer)
        learner = method.learner(self._encoder, b"gain", self._config.train.smoothing)
        return learner.balancing_gain() if isinstance(learner, LayeredLearner) else 1.0

    def _open_noise(
        self,
        record: Mapping[str, Any],
        manifest: OpenManifest,
        files: PartyFiles,
        stack: ExitStack,
        new: bool,
    ) -> UploadNoise | None:
        if not record["upload"]:
            return None
        plan, seed = UploadPlan(**record["upload"]), self._config.privacy.insecure_noise_seed
        return stack.enter_context(closing(UploadNoise(plan, manifest, files.path, seed, new)))

    def _require_in_step(self, welcome: Welcome) -> None:
        applied, steps = self.training.step, self.training.terms.plan.schedule.steps
        if welcome.next_step > steps:
            raise ProtocolError(f"the server is at step {welcome.next_step} of {steps}")
        if welcome.finished and applied < steps:
            raise ProtocolError(
                f"the server holds client {self.name!r} for finished, but it has applied "
                f"{applied} of {steps} steps. Is its folder an older copy?"
            )
        if not welcome.finished and welcome.next_step < applied:
            raise InputError(
                f"client {self.name!r} has applied {applied} steps, but the server's ledger "
                f"knows of {welcome.next_step}: the server's folder is an older copy."
            )

    def _exchange(self, inputs: Tensor, fresh: bool) -> Generator[Message, Message, Tensor | None]:
        """A step that the server has behind it needs no upload: its reply comes from the log."""
        training, step = self.training, self.training.step
        request = Message(messages.STEP, step)
        if fresh:
            if delay := self._delay:
                time.sleep(delay)
            embeddings, differences = training.learner.upload(step, inputs)
            if training.noise is not None:
                embeddings, differences = training.noise.step(step, embeddings, differences)
            tensors = {"embeddings": embeddings}
            if differences is not None:
                tensors["differences"] = differences
            batch = fingerprint(training.terms.plan.schedule.batch(step))
            precision = self._codec.precision(messages.STEP)
            request = Message(messages.STEP, step, {"batch": batch}, tensors, precision)
        answer = yield request
        if not answer.tensors:
            return None
        shape = self._codec.reply_shape(training.method, len(inputs))
        return answer.floats("reply", shape).flatten().nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def _codec(self) -> Codec:
        return self.training.terms.codec_for(self.training.manifest.offer, self._config.train.codec)

    @cached_property
    def _delay(self) -> float:
        return self._config.client(self.name).delay

    def _embed(self, kind: str, step: int, rows: slice) -> Message:
        training = self.training
        embeddings = _encode(training.encoder, training.features[rows], training.device)
        if training.noise is not None:
            embeddings = training.noise.rows(kind, step, embeddings)
        precision = self._codec.precision(kind)
        return Message(kind, step, tensors={"embeddings": embeddings}, precision=precision)


@dataclass(frozen=True)
class _Embedder(Predictor):
    encoder: nn.Module
    device: torch.device
    noise: UploadNoise | None

    def compute(self, matrix: Matrix) -> Tensor:
        return _encode(self.encoder, torch.from_numpy(matrix), self.device)

    def release(self, computed: Tensor) -> Tensor:
        """Under upload noise this spends a round of prediction."""
        return computed if self.noise is None else self.noise.rows(messages.PREDICT, 0, computed)


def _encode(encoder: nn.Module, rows: Tensor, device: torch.device) -> Tensor:
    return torch.cat([apply_in_chunks(encoder, part) for part in streamed(rows, device)])


CLIENT_SIDE = OpenClient
