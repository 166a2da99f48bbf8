"""A client with its folder: checkpoints, resuming, and the finished encoder."""

import logging
import math
import zlib
from contextlib import ExitStack, closing
from pathlib import Path

from torch import Tensor

from dpzv import storage
from dpzv.config import Config
from dpzv.data.dataset import PartyDataset
from dpzv.errors import InputError
from dpzv.models.deep import tuned_state
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.directory import CHECKPOINT_FILE, DONE_FILE, Folder, PartyFiles
from dpzv.runs.progress import CheckpointTimer
from dpzv.runs.usage import Usage, measure_usage, party_device
from dpzv.vertical.backbones import BackboneDataset, effort
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.open.client import Client, ClientManifest, Journal, Training
from dpzv.vertical.open.encoder import EncoderSpec
from dpzv.vertical.open.upload_noise import UploadNoise, UploadPlan, plan_uploads

ENCODER_FILE = "encoder.safetensors"
APPLIED_FILE = "applied.log"


def make_client(
    config: Config,
    name: str,
    supplied: InMemoryInputs,
    local: bool,
    journal: Journal | None,
    dry: bool = False,
) -> Client:
    device = party_device(config, name)
    dataset = open_client(config, name, supplied, dry)
    spec = encoder_spec(config, name, supplied, dataset)
    return Client(config, dataset, spec, device, local, journal)


def encoder_spec(
    config: Config, name: str, supplied: InMemoryInputs, dataset: PartyDataset | None = None
) -> EncoderSpec:
    width, tuned = config.client(name).embedding_dim, None
    if isinstance(dataset, BackboneDataset) and dataset.tuned:
        if name in supplied.modules:
            raise InputError(f'modules: client {name!r} takes a module only with tune = "head"')
        tuned = dataset.backbone, effort(config, name)
    return EncoderSpec(name, supplied.encoder(config, name), width, config.seed, tuned)


def open_upload_noise(
    folder: Path,
    plan: UploadPlan,
    enrolment: ClientManifest,
    insecure_seed: int | None,
    create: bool,
) -> UploadNoise:
    if create:
        Releases.create(folder, enrolment.terms.run, plan.limits)
    releases = Releases(folder, enrolment.terms.run, plan.limits)
    random = SecretRandom(insecure_seed, folder.name)
    return UploadNoise(plan, enrolment.terms, enrolment.offer.features, releases, random)


def require_same_run(folder: PartyFiles, enrolment: ClientManifest, run: str) -> None:
    if enrolment.terms.run != run:
        raise InputError(
            f"{folder.path} belongs to another run than the server's folder beside it. Restore "
            "this run's own folder."
        )


def require_encoder(folder: PartyFiles) -> None:
    if not (folder.path / ENCODER_FILE).exists():
        raise InputError(
            f"client {folder.party!r} has finished, but {folder.path / ENCODER_FILE} is missing. "
            "Restore it."
        )
    folder.tensor_fields(ENCODER_FILE)


class ClientRun:
    """Leaving its `with` block, for whatever reason, writes a last checkpoint."""

    def __init__(
        self, config: Config, folder: Folder, supplied: InMemoryInputs, local: bool
    ) -> None:
        self.done = (folder.path / DONE_FILE).exists()
        self._config = config
        self._folder = folder
        self._own_module = folder.party in supplied.modules
        self._files = ExitStack()
        self._applied: storage.Lines | None = None
        self._timer = CheckpointTimer()
        self._log = logging.getLogger(f"dpzv.{folder.party}")
        stored = folder.stored(config)
        self.client = make_client(config, folder.party, supplied, local, self)
        if stored is not None:
            record, keys = stored
            training = self.client.resume(ClientManifest.model_validate(record["enrolment"]), keys)
            plan = UploadPlan.model_validate(record["upload"]) if record["upload"] else None
            self._open(training, plan, create=False)
            self._restore(training)
            if self.done:
                require_encoder(folder)

    def __enter__(self) -> "ClientRun":
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            training = self.client.training
            if training and self._applied and training.consistent and not self.done:
                self._checkpoint(training)

    def begin(self, training: Training, keys: list[str]) -> None:
        upload, plan = self._config.upload, None
        if math.isfinite(upload.epsilon):
            plan = plan_uploads(training.terms, training.enrolment.offer, **upload.model_dump())
        record = {
            "enrolment": training.enrolment.model_dump(),
            "upload": plan and plan.model_dump(),
            "own_module": self._own_module,
        }
        with self._folder.beginning(self._config, record, keys):
            self._open(training, plan, create=True)
            self._checkpoint(training)

    def stepped(self, training: Training, reply: Tensor | None) -> None:
        assert self._applied is not None
        seen = "skipped" if reply is None else f"{zlib.crc32(reply.numpy().tobytes()):08x}"
        self._applied.write(f"{training.step - 1} {seen}")
        if self._timer.due:
            self._checkpoint(training)
            self._log.info("step %s of %s", training.step, training.terms.plan.schedule.steps)

    def trained(self, training: Training) -> Usage:
        self._checkpoint(training)
        self._folder.write_tensors(ENCODER_FILE, tuned_state(training.encoder))
        usage = measure_usage(training.features.device)
        if training.noise is None:
            return usage
        # Memory depends on the rows, and no noise covers it. The protocol needs a number.
        usage = usage.model_copy(update={"peak_memory_bytes": 0, "peak_cuda_bytes": None})
        if self._config.privacy.insecure_noise_seed is not None:
            return usage
        plan = training.noise.plan
        return usage.model_copy(update={"upload_epsilon": plan.epsilon, "upload_delta": plan.delta})

    def finished(self) -> None:
        self._folder.write_json(DONE_FILE, {})
        self.done = True

    def _open(self, training: Training, plan: UploadPlan | None, create: bool) -> None:
        folder, seed = self._folder.path, self._config.privacy.insecure_noise_seed
        if plan is not None:
            training.noise = open_upload_noise(folder, plan, training.enrolment, seed, create)
            self._files.callback(training.noise.releases.close)
        if create:
            header = b"dpzv applied %d\n" % storage.FORMAT_VERSION
            storage.write_bytes(folder / APPLIED_FILE, header)
        self._applied = self._files.enter_context(closing(storage.Lines(folder / APPLIED_FILE)))

    def _checkpoint(self, training: Training) -> None:
        fields = {"step": training.step}
        if training.descent is not None:
            fields["updates"] = training.descent.count
        with self._timer.saving():
            self._folder.write_tensors(CHECKPOINT_FILE, _state(training), fields)

    def _restore(self, training: Training) -> None:
        fields = self._folder.load_tensors_into(CHECKPOINT_FILE, _state(training))
        if training.descent is not None:
            training.descent.count = fields["updates"]
        training.step = fields["step"]
        self._log.info("resuming at step %s", training.step)


def _state(training: Training) -> dict[str, Tensor]:
    tensors = {f"encoder.{name}": t for name, t in tuned_state(training.encoder).items()}
    if training.descent is not None:
        tensors |= {f"descent.{name}": t for name, t in training.descent.state.items()}
    return tensors
