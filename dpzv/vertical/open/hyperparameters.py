"""Every setting that the config leaves open, derived from public sizes: rows, widths and ε."""

import math
import secrets
from collections.abc import Mapping

from dpzv.config import Config
from dpzv.config.methods import is_external, public_name
from dpzv.data.split import Counts
from dpzv.models.task import Task
from dpzv.privacy.plan import Noise
from dpzv.privacy.schedule import Schedule
from dpzv.transport.messages import Message, Refusal
from dpzv.vertical.open.footprint import require_server_memory
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Defaults, Method, batch_count
from dpzv.vertical.open.plan import OpenPlan
from dpzv.vertical.open.spec import (
    MOST_DIRECTIONS,
    SHARED_DIRECTIONS,
    EncoderInfo,
    OpenServerSpec,
    OpenTrainingSpec,
)
from dpzv.vertical.spec import Protected

# From this many training rows × μ on, the signal pays for training encoders and a hidden layer.
_LARGE = 2000
_WIDEST_UNSTATED = 1024
_PACKET_BYTES = 1400


def read_offer(config: Config, client: str, message: Message) -> EncoderInfo:
    offer, stated = message.parse(EncoderInfo), config.client(client).embedding_dim
    if offer.width != (stated or min(offer.width, _WIDEST_UNSTATED)):
        raise Refusal(
            f"the encoder of client {client!r} has {offer.width} outputs. Set "
            f"clients.{client}.embedding_dim to that in the server's config and the client's."
        )
    # On tables, an unstated method is chosen to suit the offers.
    method = config.method or ("dpzv" if config.data.dataset else "frozen")
    if not offer.trainable and method_class(method).trains_encoders():
        raise Refusal(
            f'the encoder of client {client!r} has no trainable weights. Use method "frozen".'
        )
    return offer.model_copy(update={"extensions": message.extensions})


def derive_plan(
    config: Config,
    counts: Counts,
    task: Task,
    offers: Mapping[str, EncoderInfo],
    own_features: int = 0,
    own_fitted: bool = False,
    local: bool = False,
) -> OpenServerSpec:
    """Nothing here sees a label or a feature. `local` says that all parties share this machine."""
    signal = counts.train * _gaussian_mu(config.privacy.epsilon, config.privacy.delta)
    name, reason = _choose_method(config, offers, signal)
    method = method_class(name)
    method.require_task(task)
    defaults = method.tuning.at(signal)
    shared = _shares_directions(config, defaults, offers)
    directions = config.train.directions or _directions(defaults, offers, shared)
    schedule = _schedule(config, defaults, counts.train)
    head_batch = config.head.batch_size or _head_batch(signal, shared)
    plan = _plan(config, method, schedule, directions, head_batch, task, signal)
    reason_not_private = config.why_not_private
    if config.privacy.insecure_noise_seed is not None:
        claimed = plan.epsilon_claimed or plan.epsilon
        plan = plan.model_copy(update={"epsilon": None, "epsilon_claimed": claimed})
    fitted = own_fitted or any(offer.fitted for offer in offers.values())
    survives_losses = config.network.on_lost == "continue"
    terms = OpenTrainingSpec(
        run=secrets.token_hex(8),
        method=public_name(name),
        plan=plan,
        counts=counts,
        directions=directions,
        learning_rate=config.train.rate or defaults.rate * min(max(signal / 3000, 0.2), 1.0),
        start_gain=defaults.start_gain,
        evaluations=_evaluations(plan.schedule.steps, config.train.evaluations, survives_losses),
        # A client that may vanish must leave embeddings of the test rows behind.
        evaluated_rows=counts.validation + counts.test * survives_losses,
        shared_directions=shared,
        codec="int2" if shared and _rounding_pays(config, plan, offers, directions) else None,
    )
    if is_external(name):
        differences = {client: terms.count_differences(client, o) for client, o in offers.items()}
        terms = terms.model_copy(update={"differences": differences})
    covered: Protected = "labels and features" if method.keeps_rows_apart(fitted) else "labels"
    large = signal >= _LARGE
    spec = OpenServerSpec(
        terms=terms,
        task=task,
        offers=dict(offers),
        own_features=own_features,
        head_hidden=(64 if large else 0) if config.head.hidden is None else config.head.hidden,
        head_learning_rate=config.head.rate or defaults.head_rate * _head_rate(task, signal),
        protects="nothing" if reason_not_private else covered,
        not_private_because=reason_not_private,
        method_reason=reason,
    )
    require_server_memory(config, spec, local)
    return spec


def _gaussian_mu(epsilon: float, delta: float) -> float:
    """A plan without noise loads no accountant, which a measured client's memory would count."""
    if math.isinf(epsilon):
        return math.inf
    from dpzv.privacy import accounting

    return accounting.gaussian_mu(epsilon, delta)


def _choose_method(
    config: Config, offers: Mapping[str, EncoderInfo], signal: float
) -> tuple[str, str | None]:
    if config.method or config.data.dataset:
        return config.method or "dpzv", None
    if not all(offer.trainable for offer in offers.values()):
        why = "an encoder has no trainable weights"
    elif not any(map(_is_narrow, offers.values())):
        why = "the embeddings are already wide enough to hold the clients' columns"
    elif signal < _LARGE:
        why = f"training rows × μ is {signal:,.0f}, and below {_LARGE:,} its noise outweighs it"
    else:
        return "dpzv", None
    return "frozen", f'method "frozen" was chosen because client training cannot help: {why}'


def _is_narrow(offer: EncoderInfo) -> bool:
    """Bins and one-hots repeat each other, so a few dimensions a column hold most of them."""
    return offer.width < min(offer.features, max(2 * offer.columns, offer.features / 4))


def _shares_directions(
    config: Config, defaults: Defaults, offers: Mapping[str, EncoderInfo]
) -> bool:
    """Every client gets the same terms, so one that cannot read these decides for all."""
    stated = config.train.direction_shape
    return (
        (stated == "shared" if stated else bool(defaults.shifts))
        and all(SHARED_DIRECTIONS in offer.extensions for offer in offers.values())
        and any(offer.shape(True) == "shared" for offer in offers.values())
    )


def _directions(defaults: Defaults, offers: Mapping[str, EncoderInfo], shared: bool) -> int:
    """More cost no privacy. They are nearly free only where every client shares them."""
    if any(offer.shape(shared) != "shared" for offer in offers.values()):
        return defaults.directions
    narrowest = min(offer.width for offer in offers.values())
    return max(defaults.directions, min(defaults.shifts * narrowest, MOST_DIRECTIONS))


def _rounding_pays(
    config: Config, plan: OpenPlan, offers: Mapping[str, EncoderInfo], directions: int
) -> bool:
    """Not without noise, where it would be the largest error, nor for a step that fits a packet."""
    entries = max(offer.width + math.ceil(directions / offer.width) for offer in offers.values())
    fits = 2 * entries * plan.schedule.largest_batch <= _PACKET_BYTES
    return math.isfinite(config.privacy.epsilon) and not (fits or config.train.codec)


def _schedule(config: Config, defaults: Defaults, rows: int) -> Schedule:
    batches = batch_count(rows, config.train.batch_size)
    epochs = config.train.epochs or defaults.epochs
    steps = max(round(epochs * batches), 1)
    if config.train.steps:
        steps = min(steps, config.train.steps) if config.train.epochs else config.train.steps
    steps = steps if defaults.epochs else 0
    return Schedule(rows=rows, batches=batches, steps=steps, seed=config.seed)


def _plan(
    config: Config,
    method: type[Method],
    schedule: Schedule,
    directions: int,
    head_batch: int,
    task: Task,
    signal: float,
) -> OpenPlan:
    privacy, head, defaults = config.privacy, config.head, method.tuning.at(signal)
    private = math.isfinite(privacy.epsilon)
    reply_clip = method.default_clip(defaults.clip * math.sqrt(directions)) if private else None
    head_clip = method.default_clip(_head_clip(task, signal)) if private and head.private else None
    draft = OpenPlan(
        schedule=schedule,
        clients=config.client_names,
        replies=Noise(clip=privacy.clip or reply_clip),
        head=Noise(clip=head.clip or head_clip),
        head_steps=head.steps or defaults.head_steps,
        head_sample_rate=min(head_batch / schedule.rows, 1.0),
        delta=privacy.delta,
    )
    if not private:
        return draft
    share = (privacy.head_share or defaults.head_share) if head.private else 0.0
    return method.calibrate(draft, privacy.epsilon, share, privacy.accounting == "paper")


def _head_batch(signal: float, shared: bool) -> int:
    """A larger sample than this costs time, and gains nothing against the noise.

    Without shared directions the plan is that of version 0.1.0, whose sample was larger.
    """
    return round(min(max(signal / 8, 2048) / (2 if shared else 1), 4096))


def _head_rate(task: Task, signal: float) -> float:
    """A regression, or two classes, need smaller weights than many classes do."""
    return {1: 0.1, 2: 0.25 if signal >= _LARGE else 0.5}.get(task.outputs, 1.0)


def _head_clip(task: Task, signal: float) -> float:
    if not task.classes:
        return 0.25
    return 1.0 if signal >= _LARGE else 0.5


def _evaluations(steps: int, count: int, from_start: bool) -> tuple[int, ...]:
    """Evenly spaced. The last one is the upload at the end, which is not listed."""
    points = {steps * point // count for point in range(1, count)} - {0}
    return tuple(sorted(points | {0} if from_start and steps else points))
