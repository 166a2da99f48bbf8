"""What a sealed client's scores tell the server about its columns, beside the open protocol.

The server knows a few rows of the client's table, and predicts each column for the others. Its own
columns and labels already tell something, so what counts is the gain in R² over those alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor
from torch.nn import functional

from dpzv.audits.least_squares import r2_score, ridge_predictions
from dpzv.audits.options import Options
from dpzv.audits.reconstruction import column_blocks, true_features, watch_uploads
from dpzv.audits.runner import AuditRunner, SealedRun, known_count, sample_of, varied
from dpzv.config import Config
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.runs.audit_results import ColumnAttack, ColumnDisclosure, ColumnR2, Gain
from dpzv.transport.messages import SCORES, Message
from dpzv.vertical.sealed.spec import SealedServerSpec

_KNOWN_ROWS = (50, 1000)
SCORED_ROWS = 3000
_DRAWN_ROWS = 200  # fewer known rows are drawn several times, up to this many in all
_TREES, _LEAF_ROWS = 50, 5
_WHOLE = "all features"  # the one "column" of images and of a backbone's outputs


class Table(NamedTuple):
    values: Tensor  # [rows, features]
    columns: dict[str, slice]


class SealedView(NamedTuple):
    """Of the first training rows, which are a random sample."""

    own: Tensor  # [rows, n]: the server's columns and the label
    codes: dict[str, Tensor]  # [rows, rounds × scores] from every client
    tables: dict[str, Table]  # the audited clients' secrets


def column_disclosure(
    runner: AuditRunner,
    config: Config,
    spec: SealedServerSpec,
    clients: Sequence[str],
    options: Options,
) -> ColumnDisclosure:
    """The sealed run uses the real labels, since they shape the scores. The open one does not."""
    counts = spec.terms.counts
    asked = [options.known_rows] if "known_rows" in options.model_fields_set else _KNOWN_ROWS
    rows = min(max(asked) + SCORED_ROWS, counts.train)
    runner.announce("features: a sealed run")
    view = sealed_view(runner, config, clients, rows)
    runner.announce("features: an open run, to compare")
    uploads: dict[str, list[Tensor]] = {}
    method = skipped = None
    try:
        method, uploads = _open_uploads(runner, config, counts, clients, rows)
    except InputError as error:
        skipped = str(error)
    attacks = []
    for known in sorted({known_count(count, rows) for count in asked}):
        runner.announce(f"features: rebuilding columns from {known:,} known rows")
        attacks += [_attack(view, name, uploads.get(name), known) for name in clients]
    return ColumnDisclosure(
        rows=rows,
        bits_per_row=spec.terms.bits_per_row,
        open_method=method,
        open_skipped=skipped,
        attacks=attacks,
    )


def sealed_view(
    runner: AuditRunner, config: Config, clients: Sequence[str], rows: int
) -> SealedView:
    run: SealedRun
    with runner.open(config) as run:
        codes: dict[str, list[Tensor]] = {name: [] for name in run.clients}

        def listen(client: str, request: Message, _: Message) -> None:
            if request.kind == SCORES:
                terms = run.spec.terms
                codes[client].append(terms.unpack(request, terms.counts.total, terms.scores)[:rows])

        run.train(listen)
    task, aligned = run.spec.task, run.aligned
    labels = task.targets(torch.from_numpy(aligned.labels[:rows]))
    labels = functional.one_hot(labels, task.outputs) if task.classes else labels[:, None]
    return SealedView(
        torch.cat([torch.from_numpy(aligned.features[:rows]), labels.float()], dim=1),
        {name: torch.cat(rounds, dim=1).float() for name, rounds in codes.items()},
        {name: _table(run, name, rows) for name in clients},
    )


def _table(run: SealedRun, name: str, rows: int) -> Table:
    client = run.clients[name]
    values = true_features(client, run.aligned.keys[:rows], run.client_side(name).training_rows)
    return Table(values, column_blocks(client) or {_WHOLE: slice(None)})


def _open_uploads(
    runner: AuditRunner, config: Config, counts: Counts, clients: Sequence[str], rows: int
) -> tuple[str, dict[str, list[Tensor]]]:
    """The open protocol's default method, and each client's uploads summed up in several ways."""
    changes = dict.fromkeys(("method", *(f"sealed.{key}" for key, _ in config.sealed)))
    # A sample may come out a row smaller than it was meant to be.
    opened = varied(config, changes | sample_of(counts, rows + 2) | {"train.evaluations": 0})
    with watch_uploads(runner, opened, clients) as (run, uploads):
        found = {name: [each[:rows] for each in uploads[name].descriptions()] for name in clients}
    return run.spec.terms.method, found


def _attack(
    view: SealedView, client: str, uploads: Sequence[Tensor] | None, known: int
) -> ColumnAttack:
    table, own, codes = view.tables[client], view.own, view.codes[client]
    every_code = [joined(own, *view.codes.values())] if len(view.codes) > 1 else []
    alone = best_r2(table, known, [own], forests=[own])
    with_codes = [joined(own, codes), *every_code]
    sealed = best_r2(table, known, [codes, *with_codes], forests=with_codes)
    opened = None
    if uploads is not None:  # they are nearly linear in the columns, so they need no forest
        opened = best_r2(table, known, [*uploads, *(joined(own, each) for each in uploads)])
    # The server may always ignore what it was sent, or guess the mean.
    columns = {
        name: ColumnR2(
            alone=max(floor, 0),
            sealed=max(sealed[name], floor, 0),
            open=None if opened is None else max(opened[name], floor, 0),
        )
        for name, floor in alone.items()
    }
    return ColumnAttack(
        client=client,
        known=known,
        sealed=_gain({name: r2.sealed - r2.alone for name, r2 in columns.items()}),
        open=_gain({n: r2.open - r2.alone for n, r2 in columns.items() if r2.open is not None}),
        columns=columns,
    )


def _gain(by_column: Mapping[str, float]) -> Gain | None:
    if not by_column:
        return None
    worst = max(by_column, key=by_column.__getitem__)
    return Gain(mean=fmean(by_column.values()), worst=by_column[worst], worst_column=worst)


def joined(*parts: Tensor) -> Tensor:
    """Side by side, each with the same variance in all, so that a wide one drowns no other."""
    return torch.cat([part / part.var(0).sum().sqrt().clamp(min=1e-12) for part in parts], dim=1)


def best_r2(
    table: Table, known: int, ridges: Sequence[Tensor], forests: Sequence[Tensor] = ()
) -> dict[str, float]:
    """By column, of the best model on any of these [rows, n] inputs. Constant ones are left out.

    The best is chosen on the scored rows, which favours the attacker a little.
    """
    rows = len(table.values)
    draws = max(min(_DRAWN_ROWS, rows // 4) // known, 1)
    scored = slice(draws * known, rows)
    truths = {name: table.values[scored, block] for name, block in table.columns.items()}
    found: dict[str, list[list[float]]] = {}
    for draw in range(draws):
        given = slice(draw * known, (draw + 1) * known)
        guesses = list(_guesses(table, given, scored, ridges, forests))
        for name, truth in truths.items():
            scores = [r2_score(guess[name], truth) for guess in guesses]
            if None not in scores:
                found.setdefault(name, []).append([score or 0.0 for score in scores])
    return {name: float(np.mean(scores, axis=0).max()) for name, scores in found.items()}


def _guesses(
    table: Table, known: slice, scored: slice, ridges: Sequence[Tensor], forests: Sequence[Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Each model's prediction of each column, for the `scored` rows."""
    given = {name: table.values[known, block] for name, block in table.columns.items()}
    widths = [values.shape[1] for values in given.values()]
    for inputs in ridges:
        for guess in ridge_predictions(
            inputs[known], torch.cat([*given.values()], 1), inputs[scored]
        ):
            yield dict(zip(given, guess.split(widths, dim=1), strict=True))
    for inputs in forests:
        yield {name: forest(inputs[known], v, inputs[scored]) for name, v in given.items()}


def forest(known: Tensor, targets: Tensor, others: Tensor) -> Tensor:
    trees = RandomForestRegressor(
        _TREES, min_samples_leaf=_LEAF_ROWS, max_features=0.5, random_state=0
    )
    trees.fit(known.numpy(), targets.squeeze(1).numpy())
    return torch.from_numpy(trees.predict(others.numpy())).view(len(others), -1)
