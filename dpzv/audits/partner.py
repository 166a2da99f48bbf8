"""Before a client joins: how well its columns could be rebuilt, measured on its own file alone.

It has neither the labels nor the server's columns, so it makes up a server. Open uploads hardly
depend on the labels, and coin flips serve. A sealed score does, so there are two trials: a server
that steers the score towards each column in turn, and an honest one whose label is a stand-in.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from dpzv.audits.disclosure import SCORED_ROWS, Table, best_r2, forest, joined, sealed_view
from dpzv.audits.least_squares import r2_score
from dpzv.audits.options import split_audit
from dpzv.audits.reconstruction import column_blocks, sampled, watch_uploads
from dpzv.audits.runner import AuditRunner, known_count
from dpzv.audits.verdict import claim_directory, write_audit
from dpzv.config import SERVER, Config, build_config
from dpzv.config.loading import anchored
from dpzv.config.schema import Name, Section
from dpzv.data.dataset import Preprocessing, key_id
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.runs.audit_results import PartnerAudit, PartnerColumn
from dpzv.runs.progress import Progress, ignore
from dpzv.text import quote
from dpzv.vertical.deployment import require_client
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.sealed.queries import make_queries
from dpzv.vertical.sealed.scores import Scorer
from dpzv.vertical.sealed.spec import Caps

_FEWEST_ROWS = 200
_LABEL = "made-up label"
_REGRESSION, _TWO_CLASSES = Task(label_range=(0.0, 1.0)), Task(classes=("0", "1"))


class PartnerOptions(Section):
    """The `[audit]` keys that go with --party."""

    stand_in: Name | None = None
    known_rows: Annotated[int, Field(ge=20, le=2000)] = 1000


def audit_partner(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None],
    report: Callable[[Progress], None] = ignore,
    *,
    party: str,
) -> PartnerAudit:
    """Write `audit.json` and its page in `out`. No other party's file is opened."""
    tree, settings, options = split_audit(config_path, settings, PartnerOptions)
    proposed = build_config(anchored(tree, config_path.parent), settings, str(config_path))
    require_client(proposed, party)
    if proposed.holds(party) != "table" or proposed.data.dataset:
        raise InputError(
            "--party measures a table of numbers and categories. For images or text, audit the "
            "whole config."
        )
    if options.stand_in and proposed.protocol != "sealed":
        raise InputError('audit.stand_in is for method = "sealed": open uploads need no label')
    config = _alone(proposed, party, options.stand_in)
    labels = _made_up_labels(config, party, options.stand_in)
    with claim_directory(out):
        supplied = InMemoryInputs({SERVER: labels})
        # No label is real, so no budget is spent.
        runner = AuditRunner(out, announce, lambda at: report(at._replace(epsilon=0.0)), supplied)
        measure = _sealed if config.protocol == "sealed" else _open
        audit = PartnerAudit(
            kind="partner",
            party=party,
            epsilon_claimed=None,
            epsilon_lower_bound=None,
            stand_in=options.stand_in,
            **measure(runner, config, party, options),
        )
        if not audit.columns:
            raise InputError(f"client {party!r} has no column that varies, so none can be rebuilt")
        write_audit(out, audit)
    return audit


def _alone(config: Config, party: str, stand_in: str | None) -> Config:
    """This client and a made-up server, which asks for the finest score that the caps allow."""
    tree = config.model_dump()
    own = tree["clients"][party] | {"test_data": None}
    own["drop"] = [*own["drop"], *([stand_in] if stand_in else [])]
    tree |= {"clients": {party: own}, "server": {"label": _LABEL, "classes": ["0", "1"]}}
    tree["privacy"] |= dict.fromkeys(("ledger", "lifetime_epsilon", "lifetime_delta"))
    if config.protocol == "sealed":
        caps = Caps.of(config, party)
        bits = min(caps.bits or 16, caps.bits_per_row)
        rounds = min(caps.rounds or 1, caps.bits_per_row // bits)
        tree["sealed"] |= {"rounds": rounds, "scores": 1, "bits": bits}
        tree["sealed"]["max_bits_per_row"] = caps.bits_per_row
    return build_config(tree)


def _made_up_labels(config: Config, party: str, stand_in: str | None) -> pd.DataFrame:
    """Coin flips, or whether the stand-in is above its median or has its commonest category."""
    tree = config.model_dump()
    if stand_in:
        tree["clients"][party] |= {"use": [stand_in], "drop": []}
    dataset = open_client(build_config(tree), party, InMemoryInputs(), dry=True)
    rows = np.arange(len(dataset.keys))
    if len(rows) < _FEWEST_ROWS:
        raise InputError(
            f"client {party!r} has {len(rows)} rows, and this measurement needs {_FEWEST_ROWS}"
        )
    sides = np.random.default_rng(config.seed).random(len(rows)) < 0.5
    if stand_in:
        preprocessing = dataset.fit(rows)
        sides = _two_sides(preprocessing, dataset.encode(preprocessing, rows), stand_in)
    return pd.DataFrame({"id": [key_id(key) for key in dataset.keys], _LABEL: sides.astype(int)})


def _two_sides(
    preprocessing: Preprocessing, matrix: NDArray[np.float32], name: str
) -> NDArray[np.bool_]:
    reason = "has one value only"
    for code in preprocessing.columns:
        if code.kind == "dropped":
            reason = f"is not usable: {code.reason}"
            continue
        values = matrix[:, np.argmax((matrix > 0).sum(0)) if code.kind == "category" else 0]
        middle = np.median(values)
        for sides in values > middle, values >= middle:
            if sides.any() and not sides.all():
                return np.asarray(sides)
    raise InputError(f"audit.stand_in: the column {quote(name)} {reason}. Name another.")


def _open(
    runner: AuditRunner, config: Config, party: str, options: PartnerOptions
) -> dict[str, Any]:
    runner.announce("an open run on made-up labels")
    with runner.open(config) as planned:
        planned.agree_plan()
    rows = min(options.known_rows + SCORED_ROWS, planned.spec.terms.counts.train)
    with watch_uploads(runner, sampled(config, planned.spec, rows)[0], [party]) as (run, uploads):
        described = list(uploads[party].descriptions())
        features = run.client_side(party).training.features[: len(described[0])].cpu()
    table = Table(features, column_blocks(run.clients[party]))
    known = known_count(options.known_rows, len(features))
    runner.announce(f"rebuilding columns from {known:,} known rows")
    found = best_r2(table, known, described)
    return {
        "method": run.spec.terms.method,
        "rows": len(features),
        "known": known,
        "upload_epsilon": config.upload.epsilon if math.isfinite(config.upload.epsilon) else None,
        "columns": {name: PartnerColumn(open=max(r2, 0)) for name, r2 in found.items()},
    }


def _sealed(
    runner: AuditRunner, config: Config, party: str, options: PartnerOptions
) -> dict[str, Any]:
    with runner.open(config) as run:
        run.agree_plan()
    terms, client = run.spec.terms, run.clients[party]
    count = min(options.known_rows + SCORED_ROWS, terms.counts.train)
    known, rows = known_count(options.known_rows, count), run.aligned.keys[:count]
    table = Table(run.client_side(party).training_rows[:count], column_blocks(client))

    # The server names the training rows, so it can name just those whose cells it knows.
    places = client.dataset.locate(rows)
    preprocessing = client.dataset.fit(places[:known])
    matrix = torch.from_numpy(client.dataset.encode(preprocessing, places))
    start = Scorer.start(matrix[:known], preprocessing, terms.bits)
    columns: dict[str, dict[str, float]] = {}
    for number, (name, block) in enumerate(table.columns.items(), 1):
        runner.announce(f"steering the score towards column {number} of {len(table.columns)}")
        given, truth = table.values[:known, block], table.values[known:, block]
        steered = _steered(start, matrix[:known], given, terms.labels == "encrypted")
        codes = (scorer.codes(matrix).float() for scorer in steered)
        scores = [r2_score(forest(each[:known], given, each[known:]), truth) for each in codes]
        if None not in scores:
            columns[name] = {"steered": max(max(score or 0, 0) for score in scores)}

    if options.stand_in:
        runner.announce("a sealed run, with the stand-in as its label")
        view = sealed_view(runner, config, [party], count)
        both = joined(view.own, view.codes[party])
        alone = best_r2(table, known, [], forests=[view.own])
        with_scores = best_r2(table, known, [both], forests=[both])
        for name, figures in columns.items():
            floor = max(alone[name], 0)
            figures |= {"label_alone": floor, "honest": max(with_scores[name], floor)}
    return {
        "method": terms.method,
        "rows": count,
        "known": known,
        "sealed": terms.findings()["sealed"],
        "cap": Caps.of(config, party).bits_per_row,
        "columns": {name: PartnerColumn(**figures) for name, figures in columns.items()},
    }


def _steered(start: Scorer, rows: Tensor, column: Tensor, encrypted: bool) -> Iterator[Scorer]:
    """The client's own fit, when the server passes off `column` [rows, n] as noise-free labels."""
    values = column[:, 0] if column.shape[1] == 1 else _category_levels(column)
    unit = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    if encrypted:
        queries = make_queries(start.basis, rows, start.directions(rows, _REGRESSION, 1, 0.0))
        sums = queries.sums(unit[:, None] - 0.5)
        yield start.after_sums(rows, _REGRESSION, 1, 0.0, queries, sums)
        return
    # A label that is sent has two values: a coin with the value as its chance, or a split in two.
    coins = torch.rand(len(unit), generator=torch.Generator().manual_seed(0))
    for labels in coins < unit, unit > unit.mean():
        yield start.after_labels(rows, _TWO_CLASSES, 1, labels.long(), 1.0)


def _category_levels(indicators: Tensor) -> Tensor:
    """[rows]: a number for each category. The commoner it is, the further from its neighbours."""
    slots = indicators.argmax(1)
    counts = slots.bincount().float()
    return (counts.cumsum(0) - counts / 2)[slots]
