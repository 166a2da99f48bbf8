"""Scoring new rows with a finished run, from its parties' files."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpzv import storage
from dpzv.config import SERVER, Config, Party
from dpzv.data.dataset import Matrix, PartyDataset, Preprocessing, key_id
from dpzv.data.tables import id_mismatch_hint, write_csv
from dpzv.data.tabular import TableDataset, id_columns, read_party_table
from dpzv.errors import InputError
from dpzv.models.devices import explaining_memory
from dpzv.models.refit import Refit, apply_in_chunks
from dpzv.runs.directory import PartyFiles
from dpzv.runs.outputs import ScoreFiles
from dpzv.runs.progress import ignore
from dpzv.vertical.client import read_manifest, require_same_run
from dpzv.vertical.inputs import InMemoryInputs, with_text
from dpzv.vertical.matching import examples
from dpzv.vertical.protocol import ENCODER_FILE, HEAD_FILE, REFIT_FILE, client_side, server_side
from dpzv.vertical.spec import Alignment, protocol_of

log = logging.getLogger("dpzv.server")

NAMED_IDS = 10  # in a warning


@dataclass(frozen=True)
class Scored:
    """`columns` are those of SCORES.csv. `missing` has, for each unscored ID, who lacks it."""

    columns: dict[str, Sequence[Any]]
    missing: dict[str, list[str]]
    missing_ids: dict[str, list[str]]  # the same IDs, by column

    def write(self, files: ScoreFiles) -> None:
        write_csv(files.scores, list(self.columns), zip(*self.columns.values(), strict=True))
        with storage.writing(files.missing):
            files.missing.unlink(missing_ok=True)  # it describes the scores just replaced
        if self.missing:
            lacking = map(" ".join, self.missing.values())
            rows = zip(*self.missing_ids.values(), lacking, strict=True)
            write_csv(files.missing, [*self.missing_ids, "missing_at"], rows)
            log.warning("all unscored IDs are in %s", files.missing)


class FinishedClient:
    """A client's share of a finished run, and its table of new rows.

    Under upload noise it holds its folder's lock until `stack` closes.
    """

    def __init__(
        self,
        config: Config,
        out: Path,
        table: TableDataset,
        supplied: InMemoryInputs,
        stack: ExitStack,
    ) -> None:
        self.name = name = table.party
        self.files, record = _open(config, out, name, ENCODER_FILE)
        self.manifest = read_manifest(record)
        if (protocol := protocol_of(self.manifest.terms.method)) != config.protocol:
            raise InputError(
                f"{self.files.path} holds a run of the {protocol} protocol, but the config's "
                f"method is of the {config.protocol} one. Use the config of that run."
            )
        _require_module(name, record["own_module"], supplied.encoder(config, name))
        self._rows = with_text(config, table)
        side = client_side(protocol)(config, self._rows, supplied, False, ignore)
        self._predictor = side.predictor(record, self.files, stack)
        # A column that cannot be read must show before any party has spent a round.
        self._rows.encode(self.manifest.preprocessing, self._rows.locate(table.keys[:1]))

    def compute(self, keys: list[str]) -> Tensor:
        with explaining_memory(f"client {self.name!r}"):
            return self._predictor.compute(_encode(self._rows, self.manifest.preprocessing, keys))

    def release(self, computed: Tensor) -> Tensor:
        """What the server may see. It may spend a round of prediction."""
        return self._predictor.release(computed)


class FinishedServer:
    """The server's share of a finished run, with its "refit" or its "private" head."""

    def __init__(self, config: Config, out: Path, head: str, supplied: InMemoryInputs) -> None:
        from dpzv.vertical.server import read_spec

        if head not in ("refit", "private"):
            raise InputError(f'the head must be "refit" or "private", not {head!r}')
        files, record = _open(config, out, SERVER, REFIT_FILE if head == "refit" else HEAD_FILE)
        self.spec = spec = read_spec(record)
        side = server_side(protocol_of(spec.terms.method))
        self._device, self._id_names = side.device(config), config.server.id_columns
        self._preprocessing = Alignment(**record["alignment"]).preprocessing
        self._head: nn.Module
        if head == "refit":
            state, fields = files.read_tensors(REFIT_FILE)
            self._head = Refit.restore(fields["layout"], state)
            log.warning("the refit head's scores are not private, and must not reach a client")
        else:
            _require_module(SERVER, record["own_module"], supplied.head(config))
            self._head = side.load_head(spec, supplied.head(config), files)
            if spec.not_private_because:
                log.warning("this head is not private: %s", spec.not_private_because)
        self._head.to(self._device)

    def own_features(self, table: TableDataset | None, keys: list[str]) -> Tensor:
        if table is None:
            return torch.zeros(len(keys), 0, device=self._device)
        return torch.from_numpy(_encode(table, self._preprocessing, keys)).to(self._device)

    def score(
        self,
        tables: Sequence[TableDataset],
        keys: list[str],
        own: Tensor,
        uploads: Mapping[str, Tensor],
        missing: Mapping[str, list[str]],
    ) -> Scored:
        """`missing` is by key. Each ID is spelt as in the first of `tables` that has it."""
        task, inputs = self.spec.task, self.spec.head_inputs(own, uploads)
        scores = task.scores(apply_in_chunks(self._head, inputs)).cpu().numpy()
        predictions = [task.classes[best] for best in scores.argmax(1)] if task.classes else None
        columns: dict[str, Sequence[Any]] = {
            **id_columns(self._id_names, keys, tables),
            "prediction": predictions or scores[:, 0].tolist(),
        }
        for index, name in enumerate(task.classes):
            columns[f"probability_{name}"] = scores[:, index].tolist()
        missing_ids = id_columns(self._id_names, list(missing), tables)
        spelt = map("|".join, zip(*missing_ids.values(), strict=True))
        return Scored(columns, dict(zip(spelt, missing.values(), strict=True)), missing_ids)


def predict_locally(config: Config, out: Path, head: str, supplied: InMemoryInputs) -> Scored:
    """`supplied.tables` has each party's new rows. A server without features needs none."""
    server = FinishedServer(config, out, head, supplied)
    names = list(server.spec.offers)
    needed = [*names, *([SERVER] if server.spec.own_features else [])]
    for party in supplied.tables.keys() - {SERVER, *needed}:
        raise InputError(f"this run has no party {party!r}. It needs data for {', '.join(needed)}.")
    for party in set(needed) - supplied.tables.keys():
        raise InputError(f"no new rows were given for party {party!r}: add --data {party}=FILE")
    order = [party for party in (SERVER, *names) if party in supplied.tables]
    tables = {p: read_new_rows(p, config.party(p), supplied.tables[p]) for p in order}
    everyone = list(dict.fromkeys(key for table in tables.values() for key in table.keys))
    missing = missing_at(everyone, {party: set(table.keys) for party, table in tables.items()})
    keys = [key for key in everyone if key not in missing]
    if not keys:
        ids = [[key_id(key) for key in table.keys] for table in tables.values()]
        shown = "; ".join(f"{party!r} has {examples(t.keys)}" for party, t in tables.items())
        hint = id_mismatch_hint(ids[0], ids[-1])
        raise InputError(f"the parties' new rows have no ID in common: {shown}. {hint}".strip())
    own = server.own_features(tables.get(SERVER), keys)
    with ExitStack() as stack:
        clients = [FinishedClient(config, out, tables[name], supplied, stack) for name in names]
        for client in clients:
            require_same_run(client.files, client.manifest, server.spec.terms.run)
        exact = [client.compute(keys) for client in clients]  # all that can fail comes first
        uploads = {c.name: c.release(rows) for c, rows in zip(clients, exact, strict=True)}
    return server.score(list(tables.values()), keys, own, uploads, missing)


def read_new_rows(party: str, section: Party, source: Any) -> TableDataset:
    return TableDataset([read_party_table(party, section, source, section.id)])


def missing_at(keys: Sequence[str], held: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """For each key that a party lacks, all those parties. It warns of them."""
    missing: dict[str, list[str]] = {}
    for party, theirs in held.items():
        if lacking := [key for key in keys if key not in theirs]:
            named = examples(lacking, NAMED_IDS)
            log.warning(
                "%s rows are not scored, as party %r lacks them: %s", len(lacking), party, named
            )
        for key in lacking:
            missing.setdefault(key, []).append(party)
    return missing


def _open(config: Config, out: Path, party: str, weights: str) -> tuple[PartyFiles, dict[str, Any]]:
    """A finished party's files and its `run.json`, once the file `weights` is known to be whole."""
    if config.data.dataset:
        raise InputError(f"only runs on tables can predict, and this is on {config.data.dataset}")
    files = PartyFiles(out, party)
    if not (files.path / weights).exists():
        raise InputError(f"{files.path} holds no finished run: {weights} is missing")
    record = files.read_record()
    if f"{config.section_name(party)}.id" not in record["settings"]:
        raise InputError(f"{files.path} holds the files of another party than {party!r}")
    files.tensor_fields(weights)
    return files, record


def _encode(table: PartyDataset, preprocessing: Preprocessing, keys: list[str]) -> Matrix:
    matrix = table.encode(preprocessing, table.locate(keys))
    for notice in table.notices:
        logging.getLogger(f"dpzv.{table.party}").warning("%s", notice)
    return matrix


def _require_module(party: str, was_own: bool, source: object) -> None:
    if was_own and source in (None, "linear", "mlp"):
        raise InputError(
            f"party {party!r} was trained with a module given in Python. Pass the same one to "
            "dpzv.predict in `modules`, or name its factory with --set."
        )
