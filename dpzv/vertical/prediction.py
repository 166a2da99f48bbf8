"""Scoring new rows with a finished run, from its parties' files."""

import functools
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpzv import storage
from dpzv.config import SERVER, Config, Party
from dpzv.data.dataset import Matrix, PartyDataset, Preprocessing, key_id
from dpzv.data.tables import id_mismatch_hint, write_csv
from dpzv.data.tabular import TableDataset, id_columns, read_party_table
from dpzv.errors import InputError
from dpzv.models.attribution import Shapley
from dpzv.models.decisions import decide
from dpzv.models.devices import explaining_memory
from dpzv.models.metrics import Scores
from dpzv.models.refit import apply_in_chunks
from dpzv.runs.directory import PartyFiles
from dpzv.runs.outputs import ScoreFiles
from dpzv.runs.progress import ignore
from dpzv.vertical.client import read_manifest, require_same_run
from dpzv.vertical.explanation import column_inputs, contributions
from dpzv.vertical.inputs import InMemoryInputs, with_samples
from dpzv.vertical.matching import examples
from dpzv.vertical.protocol import ENCODER_FILE, HEAD_FILE, REFIT_FILE, client_side, server_side
from dpzv.vertical.refitting import Model, RefitModels, blank_uploads, client_inputs, read_refit
from dpzv.vertical.spec import Alignment, protocol_of

log = logging.getLogger("dpzv.server")

NAMED_IDS = 10  # in a warning


@dataclass(frozen=True)
class Options:
    """How to score: with which head, what to do with rows that a client lacks, and how fully."""

    head: str = "refit"
    missing: str = "skip"
    explain: bool = False

    def __post_init__(self) -> None:
        if self.missing not in ("skip", "fallback"):
            raise InputError(f'missing must be "skip" or "fallback", not {self.missing!r}')

    @property
    def fallback(self) -> bool:
        return self.missing == "fallback"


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
        self._rows = with_samples(config, table, supplied)
        # A column that cannot be read must show before any party has spent a round.
        self._rows.encode(self.manifest.preprocessing, self._rows.locate(table.keys[:1]))
        side = client_side(protocol)(config, self._rows, supplied, False, ignore)
        self._predictor = side.predictor(record, self.files, stack)

    def compute(self, keys: list[str]) -> Tensor:
        return self.compute_with_features(keys)[0]

    def compute_with_features(self, keys: list[str]) -> tuple[Tensor, Matrix]:
        with explaining_memory(f"client {self.name!r}"):
            features = _encode(self._rows, self.manifest.preprocessing, keys)
            return self._predictor.compute(features), features

    def release(self, computed: Tensor) -> Tensor:
        """What the server may see. It may spend a round of prediction."""
        return self._predictor.release(computed)


@dataclass(frozen=True)
class Predictions:
    """For each row of a batch."""

    scores: Scores  # [rows, classes] probabilities, or [rows, 1] values
    predictions: list[str] | list[float]  # the class at the threshold, or the value
    missing_at: list[list[str]]  # the clients without which it was scored
    explanations: dict[str, list[float]]  # further columns of SCORES.csv, if they were asked for


class FinishedServer:
    """The server's share of a finished run, with its "refit" or its "private" head.

    It is for one thread at a time.
    """

    def __init__(self, config: Config, out: Path, head: str, supplied: InMemoryInputs) -> None:
        from dpzv.vertical.server import read_spec, refit_rows

        if head not in ("refit", "private"):
            raise InputError(f'the head must be "refit" or "private", not {head!r}')
        files, record = _open(config, out, SERVER, REFIT_FILE if head == "refit" else HEAD_FILE)
        self.spec = spec = read_spec(record)
        self.preprocessing = Alignment(**record["alignment"]).preprocessing
        self._id_names, self._blank = config.server.id_columns, blank_uploads(spec, 1)
        self._models: RefitModels | None = None
        if head == "refit":
            joint, rule = read_refit(files, REFIT_FILE), config.server.threshold
            rows = functools.partial(refit_rows, config, files, record, spec)
            self._models = RefitModels(files, spec, joint, rows, rule, config.seed)
            self._whole = self._models.without(())
            log.warning("the refit head's scores are not private, and must not reach a client")
            return
        _require_module(SERVER, record["own_module"], supplied.head(config))
        side = server_side(protocol_of(spec.terms.method))
        device = side.device(config)
        private = side.load_head(spec, supplied.head(config), files).to(device)
        self._whole = Model(lambda inputs: private(inputs.to(device)).cpu(), torch.empty(0))
        if spec.not_private_because:
            log.warning("this head is not private: %s", spec.not_private_because)
        if config.server.threshold:
            log.warning("server.threshold is the refit head's: this one gives the likelier class")

    @property
    def falls_back(self) -> bool:
        """Whether it can score rows that a client lacks. The private head cannot."""
        return self._models is not None

    def prepare(self) -> None:
        """Fit or load every fallback model now, so that no later batch waits for one."""
        self._refit("a fallback").prepare()

    def require(self, options: Options) -> None:
        """What could refuse these options comes here, before any client has spent a round."""
        if options.explain:
            self._refit("an explanation")
        if options.fallback:
            self._refit("a fallback")

    def fit_for(self, absences: Iterable[Collection[str]]) -> None:
        """Fit or load the models for these sets of absent clients."""
        for absent in {frozenset(names) for names in absences}:
            self._model(absent)

    def own_features(self, table: TableDataset | None, keys: list[str]) -> Tensor:
        if table is None:
            return torch.zeros(len(keys), 0)
        return torch.from_numpy(_encode(table, self.preprocessing, keys))

    def predict(
        self,
        own: Tensor,
        uploads: Mapping[str, Tensor],
        held: Mapping[str, Sequence[int]] | None = None,
        explain: bool = False,
    ) -> Predictions:
        """Score the rows `own` [rows, own features], with the `uploads` of any of the clients.

        A client in `held` has described only those rows, in that order. Any other client in
        `uploads` has described them all.
        """
        task, rows = self.spec.task, len(own)
        inputs, groups = self._assemble(own, uploads, held or {})
        scores, chosen = np.empty((rows, task.outputs)), np.empty(rows, np.int64)
        missing: list[list[str]] = [[]] * rows
        names = self._explained if explain else {}
        explained = torch.empty(rows, len(names) + 2, dtype=torch.float64)
        for absent, places in groups.items():
            model, block = self._model(absent), inputs[places]
            outputs = apply_in_chunks(model.outputs, block)
            scores[places] = its = task.scores(outputs).numpy()
            chosen[places] = decide(its, model.threshold)
            for place in places:
                missing[place] = list(absent)
            if explain:
                explained[places] = self._explain(model, absent, block, outputs)
        columns = ["logit", "baseline", *(f"contribution_{name}" for name in names)]
        return Predictions(
            scores,
            [task.classes[best] for best in chosen] if task.classes else scores[:, 0].tolist(),
            missing,
            dict(zip(columns, explained.T.tolist(), strict=True)) if explain else {},
        )

    def tabulate(
        self,
        tables: Sequence[TableDataset],
        keys: list[str],
        found: Predictions,
        unscored: Mapping[str, list[str]],
        options: Options,
    ) -> Scored:
        """`unscored` is by key. Each ID is spelt as in the first of `tables` that has it."""
        columns: dict[str, Sequence[Any]] = {"prediction": found.predictions}
        for index, name in enumerate(self.spec.task.classes):
            columns[f"probability_{name}"] = found.scores[:, index].tolist()
        if options.fallback:
            columns["missing_at"] = list(map(" ".join, found.missing_at))
        columns = {**id_columns(self._id_names, keys, tables), **columns, **found.explanations}
        missing_ids = id_columns(self._id_names, list(unscored), tables)
        spelt = map("|".join, zip(*missing_ids.values(), strict=True))
        return Scored(columns, dict(zip(spelt, unscored.values(), strict=True)), missing_ids)

    def _refit(self, what: str) -> RefitModels:
        if self._models is None:
            raise InputError(
                f"{what} needs the refit head, since it rests on true labels or on the server's "
                "training rows, and the private head's scores must not. Use the refit head, and "
                "keep its scores from the clients."
            )
        return self._models

    def _model(self, absent: Collection[str]) -> Model:
        return self._refit("a fallback").without(absent) if absent else self._whole

    def _assemble(
        self, own: Tensor, uploads: Mapping[str, Tensor], held: Mapping[str, Sequence[int]]
    ) -> tuple[Tensor, dict[tuple[str, ...], list[int]]]:
        """The heads' inputs, and the rows of each set of absent clients."""
        rows, whole = len(own), {}
        present = np.zeros((rows, len(self._blank)), np.bool_)
        for place, (name, blank) in enumerate(self._blank.items()):
            whole[name] = blank.repeat(rows, 1)
            if name in uploads:
                theirs = list(held[name]) if name in held else slice(None)
                whole[name][theirs], present[theirs, place] = uploads[name].to(blank), True
        patterns: dict[tuple[bool, ...], list[int]] = {}
        for row, pattern in enumerate(present.tolist()):
            patterns.setdefault(tuple(pattern), []).append(row)
        return self.spec.head_inputs(own, whole), {
            tuple(name for name, has in zip(self._blank, pattern, strict=True) if not has): places
            for pattern, places in patterns.items()
        }

    @functools.cached_property
    def _explained(self) -> dict[str, Tensor]:
        """The inputs of each of the server's columns, then of each client."""
        own = column_inputs(self.preprocessing)
        return {f"{SERVER}.{name}": inputs for name, inputs in own.items()} | client_inputs(
            self.spec
        )

    def _explain(
        self, model: Model, absent: Collection[str], inputs: Tensor, outputs: Tensor
    ) -> Tensor:
        """[rows, 2 + groups]: the logit, the baseline and the contributions."""
        self._refit("an explanation")
        groups = list(self._explained.items())
        known = [place for place, (name, _) in enumerate(groups) if name not in absent]
        shapley = Shapley([groups[place][1] for place in known], model.reference)
        logit, base, values = contributions(shapley, model.outputs, inputs, outputs, self.spec.task)
        every = values.new_zeros(len(inputs), len(groups))
        every[:, known] = values
        return torch.column_stack([logit, base, every])


def predict_locally(
    config: Config, out: Path, options: Options, supplied: InMemoryInputs
) -> Scored:
    """`supplied.tables` has each party's new rows.

    A server without features needs none. With a fallback, a client without any lacks every row.
    """
    server = FinishedServer(config, out, options.head, supplied)
    server.require(options)
    names, has_columns = list(server.spec.offers), server.spec.own_features > 0
    needed = [*names, *[SERVER] * has_columns]
    for party in supplied.tables.keys() - {SERVER, *needed}:
        raise InputError(f"this run has no party {party!r}. It needs data for {', '.join(needed)}.")
    for party in needed:
        spared = options.fallback and party != SERVER and supplied.tables
        if party not in supplied.tables and not spared:
            raise InputError(f"no new rows were given for party {party!r}: add --data {party}=FILE")
    order = [party for party in (SERVER, *names) if party in supplied.tables]
    tables = {p: read_new_rows(p, config.party(p), supplied.tables[p]) for p in order}
    everyone = list(dict.fromkeys(key for table in tables.values() for key in table.keys))
    holds = {party: set(table.keys) for party, table in tables.items()}
    keys, unscored, absent = sort_rows(
        everyone, holds | {n: set() for n in names if n not in holds}, options
    )
    if not keys:
        ids = [[key_id(key) for key in table.keys] for table in tables.values()]
        shown = "; ".join(f"{party!r} has {examples(t.keys)}" for party, t in tables.items())
        hint = id_mismatch_hint(ids[0], ids[-1])
        raise InputError(f"the parties' new rows have no ID in common: {shown}. {hint}".strip())
    held = {
        n: [row for row, key in enumerate(keys) if key in holds[n]] for n in names if n in holds
    }
    for name in (name for name, rows in held.items() if not rows):
        ours, theirs = ([key_id(key) for key in its] for its in (keys, tables[name].keys))
        hint = id_mismatch_hint(ours, theirs)
        log.warning("%s", f"no ID of party {name!r} is among the server's. {hint}".strip())
    own = server.own_features(tables.get(SERVER), keys)
    server.fit_for(absent)
    with ExitStack() as stack:
        clients = [FinishedClient(config, out, tables[n], supplied, stack) for n in held if held[n]]
        for client in clients:
            require_same_run(client.files, client.manifest, server.spec.terms.run)
        # All that can fail comes first.
        exact = [client.compute([keys[row] for row in held[client.name]]) for client in clients]
        uploads = {c.name: c.release(rows) for c, rows in zip(clients, exact, strict=True)}
    found = server.predict(own, uploads, held, options.explain)
    return server.tabulate(list(tables.values()), keys, found, unscored, options)


def read_new_rows(party: str, section: Party, source: Any) -> TableDataset:
    return TableDataset([read_party_table(party, section, source, section.id)])


def sort_rows(
    keys: Sequence[str], holds: Mapping[str, Collection[str]], options: Options
) -> tuple[list[str], dict[str, list[str]], list[list[str]]]:
    """The keys to score; who lacks each of the others; and who lacks each that needs a fallback.

    `holds` has each party's keys. No fallback scores a row that the server's own table lacks.
    """
    lackers: dict[str, list[str]] = {}
    for party, theirs in holds.items():
        for key in keys:
            if key not in theirs:
                lackers.setdefault(key, []).append(party)
    unscored = {k: who for k, who in lackers.items() if SERVER in who or not options.fallback}
    for party in holds:
        lacking = [key for key in keys if party in lackers.get(key, ())]
        if options.fallback and party != SERVER:
            if lacking := [key for key in lacking if key not in unscored]:
                named = examples(lacking, NAMED_IDS)
                log.warning(
                    "%s rows are scored without party %r, which lacks them: %s",
                    len(lacking),
                    party,
                    named,
                )
        elif lacking:
            named = examples(lacking, NAMED_IDS)
            log.warning(
                "%s rows are not scored, as party %r lacks them: %s", len(lacking), party, named
            )
    absent = [who for key, who in lackers.items() if key not in unscored]
    return [key for key in keys if key not in unscored], unscored, absent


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
