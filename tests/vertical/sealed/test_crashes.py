"""Kill the server or a client at each point of a sealed run, while the others live on."""

import errno
import math
import os
import tomllib
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import CONFIG, make_frames
from harness import (
    CHANNELS,
    ENCRYPTED,
    RANDOMISED,
    Killed,
    content,
    record_releases,
)

from dpzv import storage
from dpzv.config import SERVER, build_config
from dpzv.errors import RunError
from dpzv.privacy.ledger import Ledger
from dpzv.runs.directory import Folder, PartyFiles
from dpzv.transport.memory import exchange
from dpzv.vertical.client import Client
from dpzv.vertical.deployment import open_run
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.server import Server

pytestmark = pytest.mark.usefixtures("quick_refit")

CLIENTS = "bank", "telecom"
MODELS = "bank/encoder.safetensors", "telecom/encoder.safetensors", "server/head.safetensors"


class Crashing:
    """A run in which each point that `fatal(party, point)` picks kills its party, once.

    A killed party writes nothing more, as under `kill -9`, and is then started from its folder.
    """

    def __init__(self, out, monkeypatch, settings, fatal=lambda party, point: False):
        server, clients = make_frames(200)
        self.out, self.config = out, build_config(tomllib.loads(CONFIG), settings)
        self.kills, self.computed = [], record_releases(monkeypatch)
        self.scores = defaultdict(set)  # all that were sent, by client and round
        self.masks = {}  # of every request that was sent
        self._supplied = InMemoryInputs({SERVER: server, **clients})
        self._fatal, self._dying, self._latest = fatal, False, {}
        self._parties, self._stacks = {}, {}
        write, reserve = PartyFiles.write_tensors, Ledger.reserve

        def saving(files, name, *rest):
            if not self._dying:
                self._pass(files.party, "before", name, self._latest.get(files.party))
                write(files, name, *rest)
                self._pass(files.party, "after", name, self._latest.get(files.party))

        def charging(ledger, stream, index):
            self._pass(SERVER, "before", "charge", stream)
            reserve(ledger, stream, index)
            self._pass(SERVER, "unlogged", stream)

        monkeypatch.setattr(PartyFiles, "write_tensors", saving)
        monkeypatch.setattr(Ledger, "reserve", charging)

    @property
    def planned(self):
        return self._parties[SERVER].side is not None

    def limit(self, client, kind):
        return self._parties[SERVER].limit(client, kind)

    def handle(self, client, message):
        if message.kind == "scores":
            self.scores[client, message.step].add(content(message))
        if message.kind == "sums":
            self.masks[content(message)] = self._parties[client].side._pending.request.masks
        where = self._latest[SERVER] = self._latest[client] = client, message.kind, message.step
        for party in client, SERVER:
            self._pass(party, "before", *where)
        if (answer := self._parties[SERVER].handle(client, message)) is not None:
            for party in client, SERVER:
                self._pass(party, "after", *where)
        return answer

    def run(self):
        for party in SERVER, *CLIENTS:
            self._start(party, resume=False)
        try:
            while (result := self._attempt()) is None:
                pass
        finally:
            for stack in self._stacks.values():
                stack.close()
        assert max(Counter(release[:2] for release in self.computed).values(), default=1) == 1
        assert {len(sent) for sent in self.scores.values()} == {1}
        masks = np.concatenate([[], *self.masks.values()], axis=None)
        assert len(np.unique(masks)) == len(masks)
        return result

    def _attempt(self):
        server, clients = self._parties[SERVER], [self._parties[name] for name in CLIENTS]
        try:
            exchange(self, clients, server.traffic, greedy=True)
            return server.finish().as_dict()
        except Killed as killed:
            party = str(killed)
            self._dying = True
        except RunError as error:
            party = Path(str(error).removeprefix("cannot write ")).relative_to(self.out).parts[0]
            self.kills.append((party, str(error)))
        with suppress(RunError):  # a last checkpoint may find no room either
            self._stacks[party].__exit__(Killed, Killed(), None)
        self._dying = False
        self._start(party, resume=True)
        return None

    def _start(self, party, resume):
        self._stacks[party] = stack = ExitStack()
        if party == SERVER:
            run = stack.enter_context(open_run(self.config, self.out, resume))
            started = Server(self.config, run, self._supplied, True)
        else:
            folder = stack.enter_context(Folder(self.out, party, resume))
            started = Client(self.config, party, folder, self._supplied, True)
        self._parties[party] = stack.enter_context(started)

    def _pass(self, party, *point):
        if (party, point) not in self.kills and self._fatal(party, point):
            self.kills.append((party, point))
            raise Killed(party)


def skipped(result):
    return {name: party["steps_skipped"] for name, party in result["parties"].items()}


@pytest.mark.slow
@pytest.mark.parametrize("victim", [SERVER, "bank"])
@pytest.mark.parametrize("settings", CHANNELS)
def test_no_kill_outside_a_release_changes_the_result(tmp_path, monkeypatch, settings, victim):
    """At ε = ∞ the releases are exact, so the models must be those of an undisturbed run."""
    settings = settings | {"privacy.epsilon": math.inf}
    with monkeypatch.context() as patches:
        calm = Crashing(tmp_path / "calm", patches, settings)
        calm.run()

    def fatal(party, point):
        return party == victim and point[0] != "unlogged"

    crashing = Crashing(tmp_path / "crashing", monkeypatch, settings, fatal)
    result = crashing.run()
    assert (set(skipped(result).values()), result["notices"]) == ({0}, [])
    assert {release[0] for release in crashing.computed} == {r[0] for r in calm.computed}
    assert crashing.scores == calm.scores
    for name in MODELS:
        ours, theirs = (storage.read_tensors(run.out / name)[0] for run in (crashing, calm))
        torch.testing.assert_close(ours, theirs)
    points = {point for _, point in crashing.kills}
    asked = [("sums", 0), ("sums", 1)] if crashing.masks else [("labels", 0)]
    assert points >= {(when, "bank", *where) for when in ("before", "after") for where in asked}
    assert ("after", "checkpoint.safetensors") in {point[:2] for point in points}
    if crashing.masks and victim == SERVER:
        assert len(crashing.masks) > len(calm.masks)  # a new key needs a new request


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stream", "lost"),
    [
        pytest.param(ENCRYPTED, "bank/0", ["bank"], marks=pytest.mark.seal),
        pytest.param(ENCRYPTED, "telecom/1", ["telecom"], marks=pytest.mark.seal),
        pytest.param(ENCRYPTED, "@head/0", [SERVER], marks=pytest.mark.seal),
        pytest.param(ENCRYPTED, "@head/1", [SERVER], marks=pytest.mark.seal),
        (RANDOMISED, "@labels", [*CLIENTS, SERVER]),
    ],
)
def test_a_kill_between_the_charge_and_the_log_loses_that_release_alone(
    tmp_path, monkeypatch, settings, stream, lost
):
    crashing = Crashing(tmp_path, monkeypatch, settings, lambda _, p: p == ("unlogged", stream))
    result = crashing.run()
    assert stream not in [release[0] for release in crashing.computed]
    assert skipped(result) == {party: int(party in lost) for party in (*CLIENTS, SERVER)}
    assert ["charged, but lost" in notice for notice in result["notices"]] == [True] * len(lost)
    assert result["privacy"]["epsilon"] == pytest.approx(8, rel=0.01)
    assert stream == "@labels" or result["test"]["auc"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("settings", CHANNELS)
def test_a_full_disk_is_named_and_loses_no_release(tmp_path, monkeypatch, settings):
    """Each file has no room at the first write to it that follows the plan."""
    full, append, sync = set(), storage.append, storage.sync

    def fail_once(path):
        if crashing.planned and path not in full:
            full.add(path)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def appending(file, data):
        if Path(file.name).name != "metrics.jsonl":
            fail_once(Path(file.name))
        append(file, data)

    def syncing(path):
        if "safetensors" in path.name:
            with storage.writing(path):
                fail_once(path)
        sync(path)

    monkeypatch.setattr(storage, "append", appending)
    monkeypatch.setattr(storage, "sync", syncing)
    crashing = Crashing(tmp_path, monkeypatch, settings)
    result = crashing.run()
    assert {"ledger.jsonl", "releases.log"} < {path.name for path in full}
    assert {party for party, _ in crashing.kills} == {SERVER, *CLIENTS}
    assert set(skipped(result).values()) == {0}
    assert result["test"]["auc"] > 0.8
