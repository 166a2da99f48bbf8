"""The server up to the frozen plan: it splits the common rows, and takes the clients' offers."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from dpzv.config import SERVER, Config
from dpzv.config.settings import shared_settings
from dpzv.data.split import Counts, split
from dpzv.errors import InputError
from dpzv.record import Record
from dpzv.transport.messages import OFFER, ROWS, Message, ProtocolError, Refusal, key_tensors
from dpzv.vertical.handshake import Handshake, Purpose
from dpzv.vertical.inputs import InMemoryInputs, open_server
from dpzv.vertical.matching import Matching, OverlapError, suspicions
from dpzv.vertical.protocol import server_side
from dpzv.vertical.spec import AlignedRows, Alignment, ServerSpec

log = logging.getLogger("dpzv.server")

FEWEST_ROWS = 30
_FEWEST_TRAINING_ROWS = 10


class Planner(Handshake):
    """By itself it is the server of a check, and spends nothing.

    `local` says that one user runs every party, so messages may show any party's IDs.
    """

    def __init__(
        self, config: Config, supplied: InMemoryInputs, local: bool, purpose: Purpose = "check"
    ) -> None:
        self._side_type = server_side(config.protocol)
        self._side_type.require_support(config)
        self._device = self._side_type.device(config)
        self.dataset, self.labels, self.task = open_server(config, supplied)
        settings = {name: shared_settings(config, name, local) for name in config.client_names}
        rows = zip(self.dataset.keys, self.labels.present, strict=True)
        labelled = [key for key, present in rows if present]
        super().__init__(purpose, settings, Matching(labelled, config.matches_privately(local)))
        self.aligned: AlignedRows | None = None
        self.spec: ServerSpec | None = None
        self._config, self._supplied, self._local = config, supplied, local
        self._offers: dict[str, Record] = {}

    def awaited(self) -> Sequence[str]:
        return [name for name in self.clients if self.spec is None or name not in self.left]

    def adopt(self, rows: AlignedRows) -> None:
        """Take the rows of an earlier matching of the same files, in place of a new one."""
        self.aligned, self.rows, self._matching = rows, _rows_message(rows), None

    def _entries(self, client: str, kind: str) -> int:
        return 0

    def _serve(self, client: str, message: Message) -> Message | None:
        if message.kind != OFFER:
            raise ProtocolError("no training is under way for this client")
        offer = self._side_type.read_offer(self._config, client, message)
        if self.spec is None:
            self._offers[client] = offer
            if len(self._offers) < len(self.clients):
                return None
            self.spec = self._freeze()
        elif offer.model_dump() != self.spec.offers[client].model_dump():
            raise Refusal(
                f"the data or encoder of client {client!r} changed since the plan was made"
            )
        return Message(OFFER, fields=self.spec.terms.model_dump())

    def _settle(self, matching: Matching) -> Message:
        common, data, privacy = matching.common(), self._config.data, self._config.privacy
        notices = suspicions(matching, self._local)
        if len(common) < FEWEST_ROWS:
            raise OverlapError(len(common), FEWEST_ROWS, notices)
        times, weights = self.labels.times, self.labels.weights
        keys, counts = split(
            common,
            self._config.seed,
            data.validation_fraction,
            data.test_fraction,
            data.rows,
            None if times is None else dict(zip(self.dataset.keys, times.tolist(), strict=True)),
        )
        training = self.dataset.locate(keys[: counts.train])
        if counts.train < _FEWEST_TRAINING_ROWS:
            raise InputError(
                f"only {counts.train} of the {len(common)} common rows are left for training. "
                "Lower data.validation_fraction or data.test_fraction."
            )
        if weights is not None and np.count_nonzero(weights[training]) < _FEWEST_TRAINING_ROWS:
            raise InputError(
                f"server.weight: fewer than {_FEWEST_TRAINING_ROWS} of the {counts.train:,} "
                "training rows have a weight above 0"
            )
        if times is not None:
            notices += _uneven_parts(counts, data.validation_fraction, data.test_fraction)
        if unlabelled := len(self.dataset.keys) - len(matching.keys):
            notices.append(f"{unlabelled:,} rows have no label, and are left out")
        if privacy.delta > 1 / counts.train and math.isfinite(privacy.epsilon):
            notices.append(
                f"privacy.delta = {privacy.delta:g} is above 1/rows = {1 / counts.train:.2g}. "
                "Such a δ allows whole rows to leak: choose a smaller one."
            )
        alignment = Alignment(
            counts=counts,
            held={SERVER: len(self.dataset.keys)} | matching.sizes,
            unlabelled=unlabelled,
            preprocessing=self.dataset.fit(training),
            notices=notices,
        )
        self.aligned = AlignedRows.of(self.dataset, self.labels, keys, alignment)
        for notice in self.dataset.notices + notices:
            log.warning("%s", notice)
        return _rows_message(self.aligned)

    def _freeze(self) -> ServerSpec:
        assert self.aligned is not None
        alignment, by_date = self.aligned.alignment, self.labels.times is not None
        spec = self._side_type.derive_plan(
            self._config,
            alignment.counts,
            self.task,
            {name: self._offers[name] for name in self.clients},
            self.aligned.features.shape[1],
            alignment.preprocessing.fitted or by_date,  # either way, features reach the clients
            self._local,
        ).model_copy(update={"split_by_date": by_date})
        if spec.method_reason:
            log.warning("%s", spec.method_reason)
        self._begin(spec, self.aligned, self._new_head(spec))
        return spec

    def _new_head(self, spec: ServerSpec) -> nn.Module:
        return self._side_type.new_head(spec, self._supplied.head(self._config), self._device)

    def _begin(self, spec: ServerSpec, rows: AlignedRows, head: nn.Module) -> None:
        """All that can be checked has been, and a check ends here."""


def _uneven_parts(counts: Counts, validation_fraction: float, test_fraction: float) -> list[str]:
    share, wanted = counts.train / counts.total, 1 - validation_fraction - test_fraction
    if share > wanted - 0.1:
        return []
    return [
        f"rows of one date stay together, so {share:.0%} of the rows are for training, and not "
        f"{wanted:.0%}"
    ]


def _rows_message(rows: AlignedRows) -> Message:
    return Message(ROWS, fields=rows.alignment.counts.model_dump(), tensors=key_tensors(rows.keys))
