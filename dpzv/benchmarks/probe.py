"""One client with a backbone, alone in a fresh process, against a server that is only scripted.

It reads its data, joins and checkpoints as in a run, but skips the passes over all its rows.
"""

import importlib
import statistics
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from dpzv.benchmarks.runner import Job, serve_measurement
from dpzv.config import Config, build_config
from dpzv.data.split import split
from dpzv.models.backbones import Backbone
from dpzv.models.task import Task
from dpzv.runs.directory import Folder
from dpzv.transport import messages
from dpzv.transport.messages import Conversation, Message
from dpzv.vertical.backbones import BackboneDataset, import_libraries
from dpzv.vertical.client import Client
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.open.client import OpenClient
from dpzv.vertical.open.hyperparameters import derive_plan
from dpzv.vertical.open.spec import EncoderInfo


class _Joined(Exception):
    pass


class _JoiningClient(Client):
    """It stops where training would begin."""

    def _join(self, welcome: Welcome) -> Conversation:
        yield from super()._join(welcome)
        raise _Joined


def probe(config: Config, client: str, out: Path, steps: int, timed: bool) -> dict[str, Any]:
    torch.set_num_threads(1)
    importlib.import_module("dpzv.transport.grpc_client")  # as a real client does
    import_libraries(config, client)
    with (
        Folder(out, client, False) as folder,
        _JoiningClient(config, client, folder, InMemoryInputs(), True) as party,
    ):
        _join(party, config)
        side = cast(OpenClient, party.side)
        dataset, training = party.dataset, side.training
        schedule = training.terms.plan.schedule
        assert isinstance(dataset, BackboneDataset)
        # What passes in micro-batches needs no more memory for more of them.
        few = 2 * dataset.backbone.micro_batch if config.train.recompute else None

        def step() -> None:
            inputs = training.inputs()[:few]
            training.learner.upload(training.step, inputs)
            training.advance(inputs, torch.randn(training.method.reply_size(len(inputs))))

        @torch.no_grad()
        def forward() -> None:
            training.encoder(training.inputs()[:few])

        device = training.device
        work = (step, forward) if timed else (step if schedule.steps else forward,)
        seconds = [[_seconds(part, device) for part in work] for _ in range(steps)]
        usage = side.save_encoder()
    medians = map(statistics.median, zip(*seconds, strict=True))
    found = dict(zip(("step", "forward"), medians, strict=True)) if timed else {}
    return (
        found
        | usage.model_dump()
        | {"libraries": _libraries(dataset.backbone), "rows": schedule.largest_batch}
    )


def _join(client: Client, config: Config) -> None:
    """Script the server up to the frozen plan."""
    data, talk = config.data, client.converse()
    keys, counts = split(
        client.dataset.keys, config.seed, data.validation_fraction, data.test_fraction, data.rows
    )
    next(talk)
    talk.send(Message(messages.HELLO, fields=Welcome(matched=True).model_dump()))
    rows = Message(messages.ROWS, fields=counts.model_dump(), tensors=messages.key_tensors(keys))
    offers = dict.fromkeys(config.client_names, talk.send(rows).parse(EncoderInfo))
    terms = derive_plan(config, counts, Task(classes=("a", "b")), offers).terms
    with suppress(_Joined):
        talk.send(Message(messages.OFFER, fields=terms.model_dump()))


def _libraries(backbone: Backbone) -> str:
    """The imports that any program would need to run this backbone and talk to a server."""
    encoder = backbone.settings.encoder
    if encoder in ("text", "vision"):
        return f"grpc, torch; from transformers import {type(backbone.network).__name__}"
    return "grpc, torch" if encoder == "cnn" else "grpc, torch, torchvision"


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    """On a CPU the process's own time, which other work on the machine hardly moves."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    started = clock()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock() - started


def run_job(job: Job) -> dict[str, Any]:
    config = build_config(tomllib.loads(job["config"]))
    return probe(config, job["client"], Path(job["out"]), job["steps"], job["timed"])


if __name__ == "__main__":
    serve_measurement(run_job)
