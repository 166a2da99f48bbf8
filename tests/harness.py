"""A real server and real clients in one process, whose messages a test can watch or forge."""

import dataclasses
import tomllib
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from federations import CONFIG, make_frames

from dpzv.config import build_config
from dpzv.privacy.releases import Releases
from dpzv.privacy.schedule import fingerprint
from dpzv.storage import read_tensors
from dpzv.transport import codec
from dpzv.transport.codec import Traffic
from dpzv.transport.memory import exchange
from dpzv.transport.messages import Message
from dpzv.vertical.in_memory import open_parties
from dpzv.vertical.inputs import InMemoryInputs
from simulations.tune import no_refit

ENCRYPTED = {"method": "sealed", "sealed.labels": "encrypted", "sealed.rounds": 2}
RANDOMISED = {"method": "sealed", "sealed.labels": "randomised"}
CHANNELS = [
    pytest.param(ENCRYPTED, id="encrypted", marks=pytest.mark.seal),
    pytest.param(RANDOMISED, id="randomised"),
]


class Pause(Exception):
    pass


class Killed(Exception):
    """Ends the party that it names."""


class Rig(ExitStack):
    """`transcript` holds every (client, request, answer). `tamper` may replace a request."""

    def __init__(self, out, settings=None, frames=None, modules=None, resume=False):
        super().__init__()
        server, clients = frames or make_frames()
        supplied = InMemoryInputs({"server": server, **clients}, modules or {})
        self.config = config = build_config(tomllib.loads(CONFIG), settings)
        self.transcript, self.tamper = [], lambda client, message: message
        parties = open_parties(config, out, resume, supplied=supplied)
        self.server, clients = self.enter_context(parties)
        self.clients = {client.name: client for client in clients}

    @property
    def side(self):
        return self.server.side

    def limit(self, client, kind):
        return self.server.limit(client, kind)

    def handle(self, client, message):
        answer = self.server.handle(client, self.tamper(client, message))
        if answer is not None:
            self.transcript.append((client, message, answer))
        return answer

    def talk(self):
        exchange(self, list(self.clients.values()), Traffic())
        return self

    def finish(self):
        """The result, without the time that a real refit head would take."""
        with mock.patch("dpzv.vertical.result.fit_refit", no_refit):
            return self.server.finish().as_dict()

    def until(self, step, kind="step"):
        """Stop as the first client asks for this step. `held` is what the server has not seen."""

        def pause(client, message):
            if (message.kind, message.step) == (kind, step):
                self.held = client, message
                raise Pause
            return message

        earlier, self.tamper = self.tamper, pause
        try:
            self.talk()
        except Pause:
            self.tamper = earlier
            return self
        raise AssertionError(f"no client reached step {step}")

    def request(self, client, step, **tensors):
        """A well-formed step with random contents, except for `tensors`."""
        terms, offer = self.side.terms, self.server.spec.offers[client]
        batch, random = terms.plan.schedule.batch(step), torch.Generator().manual_seed(step)
        shapes = {
            "embeddings": (len(batch), offer.width),
            "differences": terms.method_for(client, offer).differences_shape(len(batch)),
        }
        made = {name: torch.randn(s, generator=random) for name, s in shapes.items() if s}
        return Message("step", step, {"batch": fingerprint(batch)}, made | tensors)

    def replies(self, client):
        return {
            request.step: answer.tensors.get("reply")
            for name, request, answer in self.transcript
            if (name, request.kind) == (client, "step")
        }


def record_releases(monkeypatch, instead=None):
    """Returns a list that gains (stream, index, value) whenever a release is computed.

    `instead(stream, value)` gives what is logged and sent in its place.
    """
    computed, release = [], Releases.release

    def recording(releases, stream, index, compute):
        def computing():
            computed.append((stream, index, value := compute()))
            return instead(stream, value) if instead else value

        return release(releases, stream, index, computing)

    monkeypatch.setattr(Releases, "release", recording)
    return computed


def content(message):
    """In a form that can be compared."""
    return b"".join(codec.encode(message))


def stored_tensors(path):
    """A file's tensors as bytes, without the name of the run that owns it."""
    return {name: tensor.numpy().tobytes() for name, tensor in read_tensors(path)[0].items()}


def changed(message, **tensors):
    return dataclasses.replace(message, tensors={**message.tensors, **tensors})
