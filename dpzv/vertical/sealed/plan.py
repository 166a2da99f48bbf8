"""The sealed protocol's plan, from the config, the clients' caps and public sizes."""

import math
import secrets
from collections.abc import Mapping

import torch

from dpzv.config import Config
from dpzv.config.methods import SEALED
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.memory import Need, require_memory
from dpzv.models.refit import refit_bytes
from dpzv.models.task import Task
from dpzv.privacy.calibration import calibrate
from dpzv.privacy.plan import Noise
from dpzv.transport.messages import Message, Refusal
from dpzv.vertical.sealed.defaults import Upload, default_shares, default_upload, most_scores
from dpzv.vertical.sealed.spec import (
    MOST_CLASSES,
    Caps,
    SealedServerSpec,
    SealedTrainingSpec,
    stream_name,
)
from dpzv.vertical.sealed.targets import sensitivity
from dpzv.vertical.spec import HEAD

_FEWEST_USUAL_BITS = 3  # of a score. Below that, fewer and finer scores do better.
_BYTES_PER_LOGIT = 48  # its probability, its target, and their copies


def read_offer(config: Config, client: str, message: Message) -> Caps:
    caps, asked = message.parse(Caps), config.sealed
    if excess := caps.excess(asked.rounds or 1, asked.scores or 1, asked.bits or 1):
        raise Refusal(
            f"the server asks client {client!r} for {excess}. The cap is in that client's own "
            "config, and the server cannot raise it."
        )
    return caps


def derive_plan(
    config: Config,
    counts: Counts,
    task: Task,
    offers: Mapping[str, Caps],
    own_features: int = 0,
    own_fitted: bool = False,
    local: bool = False,
) -> SealedServerSpec:
    """Nothing here sees a label or a feature."""
    if task.outputs > MOST_CLASSES:
        raise InputError(f"sealed training takes at most {MOST_CLASSES:,} classes")
    if config.head.self_training and not task.classes:
        raise InputError("head.self_training needs classes, and this label is a regression's")
    privacy, labels = config.privacy, config.sealed.labels
    assert labels is not None
    upload = _upload(config, counts.train, task, offers, own_features > 0)
    terms = SealedTrainingSpec(
        run=secrets.token_hex(8),
        method=SEALED,
        counts=counts,
        labels=labels,
        outputs=task.outputs,
        rounds=upload.rounds,
        scores=upload.scores,
        bits=upload.bits,
        clients=tuple(offers),
        delta=privacy.delta,
    )
    if labels == "encrypted":
        terms = _with_noise(terms, privacy.epsilon, privacy.head_share, own_features > 0)
        for round_ in range(terms.rounds):
            terms.layout(round_, terms.most_sums)  # refuses sums that would overflow
    elif math.isfinite(privacy.epsilon):
        terms = terms.model_copy(
            update=dict.fromkeys(("epsilon", "label_epsilon"), privacy.epsilon)
        )
    if privacy.insecure_noise_seed is not None:
        terms = terms.model_copy(update={"epsilon": None, "epsilon_claimed": terms.epsilon})
    _require_memory(terms, own_features + len(offers) * terms.rounds * terms.scores)
    few = terms.scores < min(most_scores(task), config.sealed.scores or math.inf)
    return SealedServerSpec(
        terms=terms,
        task=task,
        offers=dict(offers),
        own_features=own_features,
        protects="nothing" if config.why_not_private else "labels",
        not_private_because=config.why_not_private,
        method_reason=f"each client sends {terms.scores} of the {most_scores(task)} scores that "
        f"{task.outputs} classes could use. A higher sealed.max_bits_per_row would allow more"
        if few
        else None,
    )


def _upload(
    config: Config, rows: int, task: Task, offers: Mapping[str, Caps], server_has_columns: bool
) -> Upload:
    """What the server's config states, and for the rest the usual as far as every cap allows."""
    asked, caps = config.sealed, list(offers.values())
    if (asked.scores or 1) > most_scores(task):
        raise InputError(
            f"sealed.scores is {asked.scores}, but this task has use for {most_scores(task)}: one "
            "for two classes or a regression, and otherwise one less than the classes"
        )
    budget = min(asked.max_bits_per_row or 8192, *(cap.bits_per_row for cap in caps))
    usual = default_upload(
        task,
        rows,
        len(caps),
        config.privacy.epsilon,
        encrypted=asked.labels == "encrypted",
        server_has_columns=server_has_columns,
        budget=budget,
    )

    def choose(key: str, others: int) -> int:
        limits = (getattr(cap, key) or budget for cap in caps)
        most = min(getattr(usual, key), budget // others, *limits)
        return int(getattr(asked, key) or max(most, 1))

    bits = asked.bits or min(usual.bits, _FEWEST_USUAL_BITS)
    scores = choose("scores", (asked.rounds or 1) * bits)
    rounds = choose("rounds", scores * bits)
    upload = Upload(rounds, scores, choose("bits", rounds * scores))
    if upload.bits_a_row > budget:  # `read_offer` has checked the clients' caps
        raise InputError(
            f"sealed.rounds × scores × bits is {upload.bits_a_row}, above "
            f"sealed.max_bits_per_row = {budget}"
        )
    return upload


def _with_noise(
    draft: SealedTrainingSpec, epsilon: float, head_share: float | None, server_has_columns: bool
) -> SealedTrainingSpec:
    """Every release is one plain Gaussian one, on all the training rows."""
    rounds, clients = range(draft.rounds), len(draft.clients)
    silent = (Noise(clip=sensitivity(draft.task) / 2),) * draft.rounds
    draft = draft.model_copy(update={"sum_noise": silent, "head_noise": silent})
    if math.isinf(epsilon):
        return draft
    usual, plan = (
        default_shares(draft.task, clients, draft.rounds, server_has_columns),
        draft.privacy,
    )
    head_share = head_share or sum(usual.head)
    sums = [stream_name(draft.clients[0], round_) for round_ in rounds]
    heads = [stream_name(HEAD, round_) for round_ in rounds]
    shares = {
        plan.streams[name].event: total * part / sum(parts)
        for names, parts, total in (
            (heads, usual.head, head_share),
            (sums, usual.client, 1 - head_share),
        )
        for name, part in zip(names, parts, strict=True)
    }
    plan = calibrate(plan, epsilon, shares)
    return draft.model_copy(
        update={
            "sum_noise": tuple(plan.streams[name].noise for name in sums),
            "head_noise": tuple(plan.streams[name].noise for name in heads),
            "epsilon": plan.epsilon,
        }
    )


def _require_memory(terms: SealedTrainingSpec, inputs: int) -> None:
    rows, keys = terms.counts.train, "data.rows, or the number of classes"
    needs = [
        Need(
            "the private head",
            keys,
            rows * (2 * terms.most_sums + _BYTES_PER_LOGIT * terms.outputs),
        ),
        Need("the refit head", keys, refit_bytes(rows, inputs, terms.outputs)),
    ]
    require_memory("the server", needs, torch.device("cpu"))
