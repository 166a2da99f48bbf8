"""The server of a training run: from the clients' greetings to their last uploads."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dpzv.config import SERVER, Config
from dpzv.config.settings import shared_settings
from dpzv.data.dataset import Labels, Matrix, PartyDataset, Preprocessing
from dpzv.data.split import Counts, split
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.record import Record
from dpzv.transport.messages import OFFER, ROWS, Message, ProtocolError, Refusal, key_tensors
from dpzv.vertical.handshake import Handshake, Hello, Purpose, Welcome
from dpzv.vertical.matching import Matching, OverlapError, suspicions
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.plan import derive_plan
from dpzv.vertical.open.server import Trainer
from dpzv.vertical.open.spec import EncoderInfo, ServerSpec

log = logging.getLogger("dpzv.server")

_FEWEST_ROWS = 30
_FEWEST_TRAINING_ROWS = 10
_WIDEST_UNSTATED = 1024


class Alignment(Record):
    """What the matching found, and what the server made of its own table."""

    counts: Counts
    held: dict[str, int]  # how many rows each party has
    unlabelled: int
    preprocessing: Preprocessing
    notices: list[str]


@dataclass(frozen=True)
class Aligned:
    keys: list[str]
    alignment: Alignment
    features: Matrix
    labels: np.ndarray
    digest: str


def align(dataset: PartyDataset, labels: Labels, keys: list[str], alignment: Alignment) -> Aligned:
    """The server's data in the order of `keys`, all of which it must have."""
    rows, preprocessing = dataset.locate(keys), alignment.preprocessing
    values = labels.values[rows]
    extra = values.tobytes(), labels.present[rows].tobytes(), (rows < 0).tobytes()
    digest = dataset.digest(preprocessing, rows, *extra, repr(labels.classes).encode())
    return Aligned(keys, alignment, dataset.encode(preprocessing, rows), values, digest)


class Server(Handshake):
    """`begin` makes the trainer once the plan is frozen. Without it the server only checks.

    `local` says that one user runs every party, so messages may show any party's IDs.
    """

    def __init__(
        self,
        config: Config,
        dataset: PartyDataset,
        labels: Labels,
        task: Task,
        local: bool,
        begin: Callable[[ServerSpec, Aligned], Trainer] | None,
    ) -> None:
        purpose: Purpose = "train" if begin else "check"
        settings = {name: shared_settings(config, name, local) for name in config.client_names}
        keys = [key for key, present in zip(dataset.keys, labels.present, strict=True) if present]
        super().__init__(purpose, settings, Matching(keys, config.matches_privately(local)))
        self.aligned: Aligned | None = None
        self.setup: ServerSpec | None = None
        self.trainer: Trainer | None = None
        self._config = config
        self.dataset = dataset
        self.labels = labels
        self._task = task
        self._local = local
        self._begin = begin
        self._offers: dict[str, EncoderInfo] = {}

    def resume(self, setup: ServerSpec, aligned: Aligned, trainer: Trainer) -> None:
        self.setup, self.aligned, self.trainer = setup, aligned, trainer
        self.run, self.rows, self._matching = setup.terms.run, _rows_message(aligned), None
        self._offers = dict(setup.offers)

    def awaited(self) -> Sequence[str]:
        if self.trainer is None:
            return [name for name in self.clients if self.setup is None or name not in self.left]
        return [name for name, s in self.trainer.seats.items() if not (s.finished or s.lost)]

    def go_on_without(self, client: str) -> bool:
        """Give up on a client, if the config allows it and the cache has all that client's rows."""
        if self._config.network.on_lost == "stop" or self.trainer is None:
            return False
        seats = self.trainer.seats
        others = any(not seat.lost for name, seat in seats.items() if name != client)
        seats[client].lost = others and seats[client].filled and seats[client].evaluated >= 0
        return seats[client].lost

    def _welcome(self, client: str, hello: Hello) -> Welcome:
        if self.trainer is None:
            return super()._welcome(client, hello)
        seat, step = self.trainer.seats[client], self.trainer.releases.next_index(client)
        if hello.run is None and (seat.filled or step):
            raise Refusal(
                f"client {client!r} has already begun this run. Start it with --resume and the "
                "same --out folder, which holds its secret seed."
            )
        if seat.lost and not self.awaited():
            raise Refusal(f"the run has ended without client {client!r}")
        seat.lost = False
        return Welcome(matched=True, filled=seat.filled, next_step=step, finished=seat.finished)

    def _entries(self, client: str, kind: str) -> int:
        return self.trainer.entries(client, kind) if self.trainer else 0

    def _serve(self, client: str, message: Message) -> Message | None:
        if message.kind == OFFER:
            return self._consider(client, message.parse(EncoderInfo))
        if self.trainer is None or self.trainer.seats[client].lost:
            raise ProtocolError("no training is under way for this client")
        return self.trainer.handle(client, message)

    def _settle(self, matching: Matching) -> Message:
        common, data = matching.common(), self._config.data
        notices = suspicions(matching, self._local)
        if len(common) < _FEWEST_ROWS:
            raise OverlapError(len(common), _FEWEST_ROWS, notices)
        keys, counts = split(
            common, self._config.seed, data.validation_fraction, data.test_fraction, data.rows
        )
        if counts.train < _FEWEST_TRAINING_ROWS:
            raise InputError(
                f"only {counts.train} of the {len(common)} common rows are left for training. "
                "Lower data.validation_fraction or data.test_fraction."
            )
        if unlabelled := len(self.dataset.keys) - len(matching.keys):
            notices.append(f"{unlabelled:,} rows have no label, and are left out")
        if self._config.privacy.delta > 1 / counts.train and self._config.privacy.epsilon < np.inf:
            notices.append(
                f"privacy.delta = {self._config.privacy.delta:g} is above 1/rows = "
                f"{1 / counts.train:.2g}. Such a δ allows whole rows to leak: choose a smaller one."
            )
        preprocessing = self.dataset.fit(self.dataset.locate(keys[: counts.train]))
        alignment = Alignment(
            counts=counts,
            held={SERVER: len(self.dataset.keys)} | matching.sizes,
            unlabelled=unlabelled,
            preprocessing=preprocessing,
            notices=notices,
        )
        self.aligned = align(self.dataset, self.labels, keys, alignment)
        for notice in self.dataset.notices + notices:
            log.warning("%s", notice)
        return _rows_message(self.aligned)

    def _consider(self, client: str, offer: EncoderInfo) -> Message | None:
        stated = self._config.client(client).embedding_dim
        if offer.width != (stated or min(offer.width, _WIDEST_UNSTATED)):
            raise Refusal(
                f"the encoder of client {client!r} has {offer.width} outputs. Set "
                f"clients.{client}.embedding_dim to that in the server's config and the client's."
            )
        # On tables, an unstated method is chosen to suit the offers.
        method = self._config.method or ("dpzv" if self._config.data.dataset else "frozen")
        if not offer.trainable and method_class(method).tuning.weak.epochs:
            raise Refusal(
                f'the encoder of client {client!r} has no trainable weights. Use method "frozen".'
            )
        if self.setup is None:
            self._offers[client] = offer
            if len(self._offers) < len(self.clients):
                return None
            self.setup = self._freeze()
        elif offer != self._offers[client]:
            raise Refusal(
                f"the data or encoder of client {client!r} changed since the plan was made"
            )
        return Message(OFFER, fields=self.setup.terms.model_dump())

    def _freeze(self) -> ServerSpec:
        assert self.aligned is not None
        alignment, own = self.aligned.alignment, self.aligned.features.shape[1]
        fitted = alignment.preprocessing.fitted
        setup = derive_plan(
            self._config, alignment.counts, self._task, self._offers, own, fitted, self._local
        )
        if setup.method_reason:
            log.warning("%s", setup.method_reason)
        if self._begin is not None:
            self.trainer, self.run = self._begin(setup, self.aligned), setup.terms.run
        return setup


def _rows_message(aligned: Aligned) -> Message:
    counts = aligned.alignment.counts
    return Message(ROWS, fields=counts.model_dump(), tensors=key_tensors(aligned.keys))
