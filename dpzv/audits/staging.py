"""Where an audit's runs take place, all in this process.

None is ever finished: each leaves no weights and no `result.json`, and its folder is removed.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dpzv import storage
from dpzv.audits.watching import StagedRun
from dpzv.config import SERVER, Config, build_config
from dpzv.data.dataset import PartyDataset
from dpzv.data.split import Counts
from dpzv.runs.directory import Folder
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.usage import Usage, measure_usage, party_device
from dpzv.vertical.client import encoder_spec, open_upload_noise
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.open.client import Client, Training
from dpzv.vertical.open.upload_noise import plan_uploads
from dpzv.vertical.server import ServerRun

_SCRATCH = ".audit.scratch"
_NO_BUDGET = dict.fromkeys(("privacy.ledger", "privacy.lifetime_epsilon", "privacy.lifetime_delta"))


def varied(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with some dotted keys changed. None restores a derived default."""
    return build_config(config.model_dump(), changes)


def sample_of(counts: Counts, rows: int) -> dict[str, Any]:
    """The change that leaves about `rows` training rows, if there are more."""
    if rows >= counts.train:
        return {}
    return {"data.rows": math.ceil(counts.total * rows / counts.train)}


class Stage:
    """Where one config's runs take place. The caller holds the lock on `out`."""

    def __init__(
        self, out: Path, announce: Callable[[str], None], report: Callable[[Progress], None]
    ) -> None:
        self.announce = announce
        self._scratch = out / _SCRATCH
        self._report = report
        self._datasets: dict[str, PartyDataset] = {}

    @contextmanager
    def open(self, config: Config, made_up: NDArray[Any] | None = None) -> Iterator[StagedRun]:
        """A run on the real labels is charged to the config's lifetime budget, like any other.

        `made_up` labels, repeated as needed, replace them in split order, and the server's own
        columns become zero. Then none of the server's values is used, and nothing is charged.
        """
        config = config if made_up is None else varied(config, _NO_BUDGET)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            folder = stack.enter_context(Folder(self._scratch, SERVER, resume=False))
            server = stack.enter_context(ServerRun(config, folder, InMemoryInputs(), True, ignore))
            clients = [self._client(config, name, stack) for name in config.client_names]
            yield StagedRun(server, clients, made_up, self._report)

    def _client(self, config: Config, name: str, stack: ExitStack) -> Client:
        # A file is read once. A backbone is loaded anew, since training changes it.
        if config.has_backbone or name not in self._datasets:
            self._datasets[name] = open_client(config, name, InMemoryInputs())
        dataset = self._datasets[name]
        spec, device = (
            encoder_spec(config, name, InMemoryInputs(), dataset),
            party_device(config, name),
        )
        journal = _Forgetting(config, self._scratch / name, stack)
        return Client(config, dataset, spec, device, True, journal)


class _Forgetting:
    """A client's journal that stores no weights. Upload noise alone needs a ledger."""

    def __init__(self, config: Config, folder: Path, stack: ExitStack) -> None:
        self._config = config
        self._folder = folder
        self._stack = stack

    def begin(self, training: Training, keys: list[str]) -> None:
        upload, seed = self._config.upload, self._config.privacy.insecure_noise_seed
        if math.isfinite(upload.epsilon):
            plan = plan_uploads(training.terms, training.enrolment.offer, **upload.model_dump())
            with storage.writing(self._folder):
                self._folder.mkdir()
            training.noise = open_upload_noise(self._folder, plan, training.enrolment, seed, True)
            self._stack.callback(training.noise.releases.close)

    def stepped(self, training: Training, reply: Tensor | None) -> None:
        pass

    def trained(self, training: Training) -> Usage:
        return measure_usage(training.features.device)

    def finished(self) -> None:
        pass
