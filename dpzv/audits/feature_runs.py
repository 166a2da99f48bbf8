"""The runs in which reconstruction is measured: a sample of rows, for several K and widths."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from dpzv.audits.features import rebuild_features
from dpzv.audits.labels import known_count
from dpzv.audits.options import Options
from dpzv.audits.pictures import assemble
from dpzv.audits.staging import Stage, sample_of, varied
from dpzv.config import Config
from dpzv.errors import InputError
from dpzv.vertical.open.spec import ServerSpec
from dpzv.vertical.open.upload_noise import require_separate_uploads

_DIRECTIONS = (1, 8)
_WIDTH_FACTOR = 4
_UPLOAD_EPSILON = 8.0
_FEWEST_BATCHES = 8  # a sample is cut into more only to keep the config's batch size
_SMALLEST_BATCH = 32
_HEAD_STEPS = 20  # it has only made-up labels to learn


def feature_leakage(
    stage: Stage, config: Config, setup: ServerSpec, clients: Sequence[str], options: Options
) -> dict[str, Any]:
    rows = min(options.feature_rows, setup.terms.counts.train)
    base, batch = _sampled(config, setup, rows)
    known = known_count(options.known_rows, rows)
    noises, notes = _upload_epsilons(config, setup, options)
    grid = list(itertools.product(noises, _widths(setup, options), _directions(setup, options)))
    runs, originals = [], None
    for number, (noise, width, directions) in enumerate(grid, 1):
        stage.announce(f"features, run {number} of {len(grid)}")
        changes: dict[str, Any] = {"upload.epsilon": noise, "train.directions": directions}
        if directions != setup.terms.directions:
            changes |= {"privacy.clip": None, "train.backbone_directions": None}
        if width is not None:
            changes["model.embedding_dim"] = width
            changes |= {f"clients.{name}.embedding_dim": None for name in config.clients}
        row: dict[str, Any] = {
            "directions": directions,
            "width": width,
            "upload_epsilon": noise if math.isfinite(noise) else None,
            "as_configured": (noise, width) == (config.upload.epsilon, None)
            and directions in (None, setup.terms.directions),
            "skipped": None,
        }
        try:
            rebuilt = rebuild_features(stage, varied(base, changes), setup.task, clients, known)
        except InputError as error:  # such as a user's encoder with a width of its own
            runs.append(row | {"skipped": str(error)})
            continue
        originals = assemble(config, {name: one.truth for name, one in rebuilt.items()})
        row["picture"] = assemble(config, {name: one.guess for name, one in rebuilt.items()})
        runs.append(row | {"clients": {name: one.fields for name, one in rebuilt.items()}})
    return {
        "rows": rows,
        "batch_size": batch,
        "known": known,
        "notes": notes,
        "originals": originals,
        "runs": runs,
    }


def _sampled(config: Config, setup: ServerSpec, rows: int) -> tuple[Config, int]:
    """The config on `rows` training rows with as many epochs, and its batch size."""
    counts, schedule = setup.terms.counts, setup.terms.plan.schedule
    batches = math.ceil(rows / max(schedule.largest_batch, _SMALLEST_BATCH))
    batches = min(schedule.batches, max(batches, _FEWEST_BATCHES))
    # A sample may come out a row or two larger, which must not add a batch.
    size = math.ceil((rows + 2 * (rows < counts.train)) / batches)
    changes = {
        "method": setup.terms.method,
        "train.batch_size": size,
        "train.steps": math.ceil(schedule.steps * batches / schedule.batches) or None,
        "train.evaluations": 0,
        "head.steps": _HEAD_STEPS,
    }
    return varied(config, changes | sample_of(counts, rows)), math.ceil(rows / batches)


def _directions(setup: ServerSpec, options: Options) -> Sequence[int | None]:
    """None, where the method uploads no differences."""
    terms, (name, offer) = setup.terms, next(iter(setup.offers.items()))
    if not terms.plan.schedule.steps or terms.method_for(name, offer).differences_shape(1) is None:
        return [None]
    return sorted(options.directions or {*_DIRECTIONS, terms.directions})


def _widths(setup: ServerSpec, options: Options) -> Sequence[int | None]:
    """None stands for the config's own widths."""
    own = {offer.width for offer in setup.offers.values()}
    if options.widths:
        return [None if own == {width} else width for width in sorted(options.widths)]
    if max(own) >= 2 * _WIDTH_FACTOR:
        return [max(own) // _WIDTH_FACTOR, None]
    return [None, max(own) * _WIDTH_FACTOR]


def _upload_epsilons(
    config: Config, setup: ServerSpec, options: Options
) -> tuple[list[float], list[str]]:
    """With inf for no noise, and why there is no other if there is none."""
    own = config.upload.epsilon
    asked = options.upload_epsilons or [own if math.isfinite(own) else _UPLOAD_EPSILON]
    try:
        require_separate_uploads(any(o.fitted for o in setup.offers.values()), setup.terms.method)
    except InputError as error:
        return [math.inf], [f"Upload noise was not tried, because here {error}"]
    return sorted({math.inf, *asked}, reverse=True), []
