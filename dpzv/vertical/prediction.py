"""Scoring new rows with a finished run: on one machine, or jointly over gRPC."""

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
from dpzv.config.settings import matching_setting
from dpzv.data.dataset import PartyDataset, Preprocessing, key_id
from dpzv.data.tables import id_mismatch_hint, write_csv
from dpzv.data.tabular import TableDataset, id_columns, read_party_table
from dpzv.errors import InputError
from dpzv.models.deep import tuned_state
from dpzv.models.refit import Refit, apply_in_chunks
from dpzv.runs.directory import Folder, PartyFiles
from dpzv.runs.outputs import ScoreFiles
from dpzv.runs.usage import party_device
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_client import run_client
from dpzv.transport.messages import PREDICT
from dpzv.vertical import serve
from dpzv.vertical.client import ENCODER_FILE, encoder_spec, open_upload_noise, require_same_run
from dpzv.vertical.deployment import Endpoint, require_client
from dpzv.vertical.handshake import Hello
from dpzv.vertical.inputs import InMemoryInputs, with_text
from dpzv.vertical.joint_prediction import PredictionClient, PredictionServer
from dpzv.vertical.matching import Matching, examples
from dpzv.vertical.open.cache import Cache
from dpzv.vertical.open.client import ClientManifest
from dpzv.vertical.open.head import build_head
from dpzv.vertical.open.spec import ServerSpec
from dpzv.vertical.open.upload_noise import UploadNoise, UploadPlan
from dpzv.vertical.planning import Alignment
from dpzv.vertical.result import HEAD_FILE, REFIT_FILE

_NAMED = 10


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
            logging.getLogger("dpzv.server").warning("all unscored IDs are in %s", files.missing)


class _Part:
    """One party's share of a finished run, and its table of new rows."""

    def __init__(self, config: Config, out: Path, party: str, weights: str) -> None:
        if config.data.dataset:
            raise InputError(
                f"only runs on tables can predict, and this is on {config.data.dataset}"
            )
        self.files, self.party = PartyFiles(out, party), party
        if not (self.files.path / weights).exists():
            raise InputError(f"{self.files.path} holds no finished run: {weights} is missing")
        self.record = self.files.read_record()
        if f"{config.section_name(party)}.id" not in self.record["settings"]:
            raise InputError(f"{self.files.path} holds the files of another party than {party!r}")
        self.weights = weights
        self.fields = self.files.tensor_fields(weights)
        self.device = party_device(config, party)
        self.log = logging.getLogger(f"dpzv.{party}")

    def load(self, module: nn.Module) -> nn.Module:
        try:
            self.files.load_tensors_into(self.weights, tuned_state(module))
        except InputError as error:
            raise InputError(
                f"the weights in {self.files.path} do not fit the module given for "
                f"{self.party!r}. Give the same module or factory as in training. ({error})"
            ) from error
        return module.to(self.device)

    def features(
        self, table: PartyDataset, preprocessing: Preprocessing, keys: list[str]
    ) -> Tensor:
        matrix = table.encode(preprocessing, table.locate(keys))
        for notice in table.notices:
            self.log.warning("%s", notice)
        return torch.from_numpy(matrix).to(self.device)


class _ClientPart(_Part):
    """Under upload noise it holds its folder's lock until `stack` closes."""

    def __init__(
        self,
        config: Config,
        out: Path,
        table: TableDataset,
        supplied: InMemoryInputs,
        stack: ExitStack,
    ) -> None:
        name = table.party
        super().__init__(config, out, name, ENCODER_FILE)
        self.enrolment = ClientManifest.model_validate(self.record["enrolment"])
        _require_module(name, self.record["own_module"], supplied.encoder(config, name))
        self._rows = with_text(config, table)
        spec = encoder_spec(config, name, supplied, self._rows)
        self._encoder = self.load(spec.build(self.enrolment.offer.features)[0])
        self._noise: UploadNoise | None = None
        if self.record["upload"]:
            plan = UploadPlan.model_validate(self.record["upload"])
            folder = stack.enter_context(Folder(out, name, resume=True))
            seed = config.privacy.insecure_noise_seed
            self._noise = open_upload_noise(folder.path, plan, self.enrolment, seed, False)
            stack.callback(self._noise.releases.close)
            self._noise.next_prediction()
        # A column that cannot be read must show before any party has spent a round.
        self._rows.encode(self.enrolment.preprocessing, self._rows.locate(table.keys[:1]))

    def embed(self, keys: list[str]) -> Tensor:
        features = self.features(self._rows, self.enrolment.preprocessing, keys)
        return apply_in_chunks(self._encoder, features)

    def release(self, embeddings: Tensor) -> Tensor:
        """What the server may see. Under upload noise this spends a round of prediction."""
        return embeddings if self._noise is None else self._noise.rows(PREDICT, 0, embeddings)


class _ServerPart(_Part):
    def __init__(self, config: Config, out: Path, head: str, supplied: InMemoryInputs) -> None:
        if head not in ("refit", "private"):
            raise InputError(f'the head must be "refit" or "private", not {head!r}')
        super().__init__(config, out, SERVER, REFIT_FILE if head == "refit" else HEAD_FILE)
        self.setup = ServerSpec.model_validate(self.record["setup"])
        self.widths = {name: offer.width for name, offer in self.setup.offers.items()}
        self._id_names = config.server.id_columns
        self._head: nn.Module
        if head == "refit":
            state = self.files.read_tensors(self.weights)[0]
            self._head = Refit.restore(self.fields["layout"], state).to(self.device)
            self.log.warning("the refit head's scores are not private, and must not reach a client")
        else:
            _require_module(SERVER, self.record["own_module"], supplied.head(config))
            self._head = self.load(build_head(self.setup, supplied.head(config)))
            if self.setup.not_private_because:
                self.log.warning("this head is not private: %s", self.setup.not_private_because)

    def own_features(self, table: TableDataset | None, keys: list[str]) -> Tensor:
        if table is None:
            return torch.zeros(len(keys), 0, device=self.device)
        preprocessing = Alignment.model_validate(self.record["alignment"]).preprocessing
        return self.features(table, preprocessing, keys)

    def score(
        self,
        tables: Sequence[TableDataset],
        keys: list[str],
        own: Tensor,
        embeddings: Mapping[str, Tensor],
        missing: Mapping[str, list[str]],
    ) -> Scored:
        """`missing` is by key. Each ID is spelt as in the first of `tables` that has it."""
        cache, task = Cache(own, self.widths), self.setup.task
        for name, values in embeddings.items():
            cache.store(name, 0, values)
        scores = task.scores(apply_in_chunks(self._head, cache.values)).cpu().numpy()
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
    server = _ServerPart(config, out, head, supplied)
    needed = [*server.widths, *([SERVER] if server.setup.own_features else [])]
    for party in supplied.tables.keys() - {SERVER, *needed}:
        raise InputError(f"this run has no party {party!r}. It needs data for {', '.join(needed)}.")
    for party in set(needed) - supplied.tables.keys():
        raise InputError(f"no new rows were given for party {party!r}: add --data {party}=FILE")
    order = [party for party in (SERVER, *server.widths) if party in supplied.tables]
    tables = {p: _new_rows(p, config.party(p), supplied.tables[p]) for p in order}
    everyone = list(dict.fromkeys(key for table in tables.values() for key in table.keys))
    missing = _missing(everyone, {party: set(table.keys) for party, table in tables.items()})
    keys = [key for key in everyone if key not in missing]
    if not keys:
        ids = [[key_id(key) for key in table.keys] for table in tables.values()]
        shown = "; ".join(f"{party!r} has {examples(t.keys)}" for party, t in tables.items())
        hint = id_mismatch_hint(ids[0], ids[-1])
        raise InputError(f"the parties' new rows have no ID in common: {shown}. {hint}".strip())
    own = server.own_features(tables.get(SERVER), keys)
    with ExitStack() as stack:
        clients = [_ClientPart(config, out, tables[n], supplied, stack) for n in server.widths]
        for client in clients:
            require_same_run(client.files, client.enrolment, server.setup.terms.run)
        exact = [client.embed(keys) for client in clients]  # all that can fail comes first
        embeddings = {c.party: c.release(rows) for c, rows in zip(clients, exact, strict=True)}
    return server.score(list(tables.values()), keys, own, embeddings, missing)


def predict_as_server(
    config: Config, out: Path, file: Path, head: str, endpoint: Endpoint
) -> Scored:
    part, table = (
        _ServerPart(config, out, head, InMemoryInputs()),
        _new_rows(SERVER, config.server, file),
    )
    own = part.own_features(table, table.keys)  # before a client spends a round on them
    matching = Matching(table.keys, config.matches_privately(False))
    settings, timeout = matching_setting(config, False), config.network.timeout
    server = PredictionServer(part.setup.terms.run, part.widths, settings, matching)
    names = server.clients
    with serve.listening(server, names, Traffic(), endpoint.address, endpoint.identity) as listener:
        serve.wait_for_clients(listener, server, timeout)
        serve.drain(lambda: [name for name in names if name not in server.left], timeout)
    own, missing = own[table.locate(server.keys)], _missing(table.keys, server.overlaps)
    return part.score([table], server.keys, own, server.embeddings, missing)


def predict_as_client(config: Config, name: str, out: Path, file: Path, endpoint: Endpoint) -> None:
    require_client(config, name)
    table = _new_rows(name, config.client(name), file)
    with ExitStack() as stack:
        part = _ClientPart(config, out, table, InMemoryInputs(), stack)
        settings, run = matching_setting(config, False), part.enrolment.terms.run
        client = PredictionClient(
            name,
            Hello(purpose="predict", settings=settings, run=run),
            table.keys,
            config.matches_privately(False),
            lambda keys: part.release(part.embed(keys)),
        )
        timeout = config.network.timeout
        run_client(client, endpoint.address, endpoint.identity, timeout, False, lambda: client.done)
    common = set(client.common)
    part.log.info("%s rows were scored; only the server has the scores", len(common))
    if unscored := [key for key in table.keys if key not in common]:
        named = examples(unscored, _NAMED)
        part.log.warning(
            "%s rows were not scored, as another party lacks them: %s", len(unscored), named
        )


def _new_rows(party: str, section: Party, source: Any) -> TableDataset:
    return TableDataset([read_party_table(party, section, source, section.id)])


def _missing(keys: Sequence[str], held: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    missing: dict[str, list[str]] = {}
    for party, theirs in held.items():
        if lacking := [key for key in keys if key not in theirs]:
            logging.getLogger("dpzv.server").warning(
                "%s rows are not scored, as party %r lacks them: %s",
                len(lacking),
                party,
                examples(lacking, _NAMED),
            )
        for key in lacking:
            missing.setdefault(key, []).append(party)
    return missing


def _require_module(party: str, was_own: bool, source: object) -> None:
    if was_own and source in (None, "linear", "mlp"):
        raise InputError(
            f"party {party!r} was trained with a module given in Python. Pass the same one to "
            "dpzv.predict in `modules`, or name its factory with --set."
        )
