"""The memory that a run will need, from public sizes, so that one too large never starts.

Each figure counts the large arrays that are alive together, in bytes per entry, and leaves out
the allocator's slack and a backbone's activations. So it errs towards letting a run start.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from dpzv.config import SERVER, Config
from dpzv.data.split import Counts
from dpzv.memory import Need, require_memory
from dpzv.models.refit import refit_bytes
from dpzv.runs.usage import party_device
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Method
from dpzv.vertical.open.spec import OpenServerSpec

_WIDTH = "model.embedding_dim"
_STEP = f"train.batch_size, train.directions or {_WIDTH}"
_CODEC_BYTES = {"fp32": 4, "fp16": 2}  # for an entry; the others take one at most


def client_needs(
    config: Config, method: Method | None, counts: Counts, batch: int, width: int, weights: int
) -> Iterator[Need]:
    """Beyond its rows, which it holds already. `method` is None if it takes no steps."""
    wire = _CODEC_BYTES.get(config.train.codec or "fp16", 1)
    yield Need("its encoder", _WIDTH, 8 * weights)
    for rows, size in (counts.train, wire), (counts.total - counts.train, 4):
        entries = rows * width
        # Embeddings and their chunks; then the bytes of a message, joined and cut into frames.
        yield Need("its rows' embeddings", _WIDTH, 4 * weights + 8 * entries)
        yield Need("its rows' embeddings", _WIDTH, 4 * (weights + entries), 3 * size * entries)
        if math.isfinite(config.upload.epsilon):  # in float64, with the noise's random bits
            yield Need("the noise on its uploads", _WIDTH, 12 * entries, 24 * entries)
    if method is None:
        return
    entries = method.upload_entries(batch)
    yield Need("a training step", _STEP, 12 * weights + 4 * entries, 3 * wire * entries)
    if math.isfinite(config.upload.epsilon):
        yield Need("the noise on its uploads", _STEP, 16 * entries, 24 * entries)
    working = method.client_entries(batch, weights)
    yield Need("a training step", _STEP, 4 * (weights + working))


def require_server_memory(config: Config, spec: OpenServerSpec, local: bool) -> None:
    """`local` says that the clients run on this machine too."""
    device = party_device(config, SERVER)
    require_memory("the server", _server_needs(config, spec, with_clients=False), device)
    if local:
        needs, apart = _server_needs(config, spec, True), config.network.transport != "memory"
        require_memory("the parties together", needs, device, elsewhere=apart)


def _server_needs(config: Config, spec: OpenServerSpec, with_clients: bool) -> Iterator[Need]:
    terms, inputs, outputs = spec.terms, spec.head_width, spec.task.outputs
    plan, counts, wire = terms.plan, terms.counts, _CODEC_BYTES.get(config.train.codec or "fp16", 1)
    hidden = 0 if config.model.head else spec.head_hidden
    weights = (inputs + 1) * (outputs + hidden) + outputs * hidden
    lasting = 4 * counts.total * inputs + 8 * weights  # the cache, the head and its momentum
    head_keys = f"head.hidden or {_WIDTH}" if hidden else _WIDTH

    def in_flight(entries: list[int]) -> int:
        """Every client's message, decoded and as frames. A client keeps its own until the reply."""
        return sum(entries) * (4 + wire + 4 * with_clients)

    def stages() -> Iterator[Need]:
        uploads = [counts.train * offer.width for offer in spec.offers.values()]
        yield Need("the clients' embeddings", _WIDTH, 8 * max(uploads), in_flight(uploads))
        yield Need("the refit head", _WIDTH, refit_bytes(counts.train, inputs, outputs))
        batch = plan.schedule.largest_batch if plan.schedule.steps else 0
        methods = {name: terms.method_for(name, offer) for name, offer in spec.offers.items()}
        # The head trains inside the clients' steps, while their messages and rows wait.
        block = 4 * batch * inputs
        messages = in_flight([method.upload_entries(batch) for method in methods.values()])
        reply = 4 * max(method.server_entries(batch) for method in methods.values())
        yield Need("a training step", _STEP, 2 * block + reply, messages)
        if with_clients and plan.schedule.steps > 1:
            sizes = {name: offer.features * offer.width for name, offer in spec.offers.items()}
            working = max(methods[name].client_entries(batch, sizes[name]) for name in methods)
            yield Need("a training step", _STEP, 4 * working, messages)
        per_row, noise = method_class(terms.method).head_step_bytes(inputs, hidden, weights)
        sample, noise = round(counts.train * plan.head_sample_rate), noise if plan.head.std else 0
        for purpose, keys, size, host in (
            (
                "the head's pass over a batch",
                "train.batch_size",
                12 * batch * max(inputs, hidden),
                0,
            ),
            ("a step of the head", "head.batch_size", sample * per_row, 0),
            ("the head's gradient", "", 16 * weights, noise),
        ):
            named = f"{keys}{', ' if hidden else ' or '}{head_keys}" if keys else head_keys
            named = named if size + host > messages else _STEP
            yield Need(purpose, named, block + size, host + messages)

    return (replace(need, tensors=need.tensors + lasting) for need in stages())
