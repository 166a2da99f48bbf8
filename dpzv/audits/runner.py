"""An audit's runs: the real server and clients in this process, which an auditor watches or joins.

None is ever finished: each leaves no model and no `result.json`, and its folder is removed.
"""

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from dpzv.config import Config, build_config
from dpzv.data.dataset import PartyDataset
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.privacy.plan import Plan
from dpzv.report.wording import counted
from dpzv.runs.budget import lifetime_budget
from dpzv.runs.directory import Folder
from dpzv.runs.progress import Progress
from dpzv.transport.memory import exchange
from dpzv.transport.messages import OFFER, Message
from dpzv.vertical.client import Client
from dpzv.vertical.deployment import open_run
from dpzv.vertical.in_memory import agree_plan
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.open.client import OpenClient
from dpzv.vertical.open.server import OpenServer
from dpzv.vertical.open.spec import OpenServerSpec
from dpzv.vertical.protocol import ClientSide, ServerSide
from dpzv.vertical.sealed.client import SealedClient
from dpzv.vertical.sealed.server import SealedServer
from dpzv.vertical.sealed.spec import SealedServerSpec
from dpzv.vertical.server import Server
from dpzv.vertical.spec import AlignedRows, ServerSpec

Listener = Callable[[str, Message, Message], None]  # a client, its request and the answer

_Spec = TypeVar("_Spec", bound=ServerSpec)
_Server = TypeVar("_Server", bound=ServerSide)
_Client = TypeVar("_Client", bound=ClientSide)

_SCRATCH = ".audit.scratch"
_MADE_UP = "made up by an audit"
_NO_BUDGET = dict.fromkeys(("privacy.ledger", "privacy.lifetime_epsilon", "privacy.lifetime_delta"))


def varied(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with some dotted keys changed. None restores a derived default."""
    return build_config(config.model_dump(), changes)


def sample_of(counts: Counts, rows: int) -> dict[str, Any]:
    """The change that leaves about the first `rows` training rows, if there are more."""
    if rows >= counts.train:
        return {}
    return {"data.rows": math.ceil(counts.total * rows / counts.train)}


def known_count(asked: int, rows: int) -> int:
    """How many rows an attacker is given. Most must stay unknown."""
    return max(min(asked, rows // 4), 2)


def side_labels(task: Task, sides: NDArray[np.bool_]) -> NDArray[Any]:
    """Tails and heads are the first two classes, or the two ends of a regression's range."""
    return np.array(task.label_range or (0, 1))[sides.astype(np.int64)]


def require_budget(config: Config, plans: Sequence[Plan], part: str, remedy: str) -> None:
    """All or nothing: half an audit would spend budget and answer little."""
    if (budget := lifetime_budget(config)) is None or not plans:
        return
    costs = [plan.epsilon for plan in plans if plan.epsilon is not None]
    try:
        total = math.fsum(costs) if len(costs) == len(plans) else None
        budget.check(total, math.fsum(plan.delta for plan in plans))
    except InputError as error:
        raise InputError(
            f"{part} takes {counted(len(plans), 'run')} on the real labels. Taken together, "
            f"{error}. Nothing was spent. {remedy}"
        ) from error


class AuditedRun(Generic[_Spec, _Server, _Client]):
    """Stands between the real server and whoever talks to it."""

    def __init__(
        self,
        config: Config,
        server: Server,
        clients: list[Client],
        made_up: NDArray[np.bool_] | None,
        report: Callable[[Progress], None],
    ) -> None:
        self.config, self.server = config, server
        self.clients = {client.name: client for client in clients}
        self.limit = server.limit
        self.matched: AlignedRows | None = None  # with the real labels, unlike `aligned`
        self._made_up = made_up
        self._report = report
        self._listener: Listener | None = None

    @property
    def aligned(self) -> AlignedRows:
        assert self.server.aligned is not None
        return self.server.aligned

    @property
    def spec(self) -> _Spec:
        assert self.server.spec is not None
        return cast(_Spec, self.server.spec)

    @property
    def server_side(self) -> _Server:
        assert self.server.side is not None
        return cast(_Server, self.server.side)

    def client_side(self, name: str) -> _Client:
        return cast(_Client, self.clients[name].side)

    def agree_plan(self) -> None:
        """The real clients join, and stop before they send anything about a row."""
        agree_plan(self, list(self.clients.values()), self.server.traffic)

    def train(self, listener: Listener | None = None) -> None:
        """The real clients go all the way."""
        self._listener = listener
        exchange(self, list(self.clients.values()), self.server.traffic)

    def handle(self, client: str, message: Message) -> Message | None:
        if message.kind == OFFER and self.matched is None:
            self.matched = self.aligned
            if self._made_up is not None:
                self._replace_table(self._made_up)
        answer = self.server.handle(client, message)
        if answer is not None and self.server.side is not None:
            if self._listener is not None:
                self._listener(client, message, answer)
            spent = self.spec.terms.privacy.epsilon if self._made_up is None else 0.0
            self._report(self.server_side.progress()._replace(phase="auditing", epsilon=spent))
        return answer

    def _replace_table(self, sides: NDArray[np.bool_]) -> None:
        """The digest matches no real table, so a folder left by a crash cannot be resumed."""
        real, labels = self.aligned, side_labels(self.server.task, sides)
        self.server.aligned = dataclasses.replace(
            real,
            labels=np.resize(labels, real.labels.shape).astype(real.labels.dtype),
            features=np.zeros_like(real.features),
            digest=_MADE_UP,
        )


AnyRun = AuditedRun[Any, Any, Any]
OpenRun = AuditedRun[OpenServerSpec, OpenServer, OpenClient]
SealedRun = AuditedRun[SealedServerSpec, SealedServer, SealedClient]


class AuditRunner:
    """Makes the runs of one audit, one at a time. The caller holds the lock on `out`."""

    def __init__(
        self,
        out: Path,
        announce: Callable[[str], None],
        report: Callable[[Progress], None],
        supplied: InMemoryInputs | None = None,
        place: int = 0,
    ) -> None:
        """`supplied` may hold a table in place of the server's file. A worker has a `place`."""
        self.out, self.announce = out, announce
        self._supplied = supplied or InMemoryInputs()
        self._scratch = out / f"{_SCRATCH}{place or ''}"
        self._report = report
        self._datasets: dict[str, PartyDataset] = {}
        self._matched: dict[str, AlignedRows] = {}

    def remove_scratch(self) -> None:
        """The workers' folders too, which a killed one leaves."""
        for folder in self.out.glob(f"{_SCRATCH}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def open(self, config: Config, made_up: NDArray[np.bool_] | None = None) -> Iterator[AnyRun]:
        """A run on the real labels is charged to the config's lifetime budget, like any other.

        `made_up` heads and tails, repeated as needed, replace them in split order, and the server's
        own columns become zero. Then none of the server's values is used, and nothing is charged.
        """
        config = config if made_up is None else varied(config, _NO_BUDGET)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            run = stack.enter_context(open_run(config, self._scratch, False))
            server = stack.enter_context(Server(config, run, self._supplied, True))
            clients = [self._client(config, name, stack) for name in config.client_names]
            # The same settings find the same common rows, so the IDs are matched once for each.
            settings = config.model_dump_json(include={"seed", "data", "server"})
            if settings in self._matched:
                server.adopt(self._matched[settings])
            audited: AnyRun = AuditedRun(config, server, clients, made_up, self._report)
            yield audited
            if audited.matched is not None:
                self._matched[settings] = audited.matched

    def _client(self, config: Config, name: str, stack: ExitStack) -> Client:
        folder = stack.enter_context(Folder(self._scratch, name, resume=False))
        # A file is read once. A backbone is loaded anew, since training changes it.
        if not config.has_backbone and name not in self._datasets:
            self._datasets[name] = open_client(config, name, InMemoryInputs())
        dataset = self._datasets.get(name)
        client = Client(config, name, folder, InMemoryInputs(), True, dataset=dataset)
        return stack.enter_context(client)
