"""What every protocol does, over both transports. A new protocol adds one entry to `PROTOCOLS`."""

import dataclasses
from collections import Counter, defaultdict
from contextlib import suppress

import pytest
import torch
from federations import write_federation
from harness import ENCRYPTED, RANDOMISED, Killed, content, record_releases
from threads import Threads, background, finish

from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.client import Client
from dpzv.vertical.server import Server
from dpzv.vertical.simulation import simulate

pytestmark = pytest.mark.usefixtures("quick_refit")

# The settings, then the kind and step of a message that a release answers, and of an upload.
PROTOCOLS = [
    pytest.param(({"train.steps": 4, "head.batch_size": 140}, ("step", 2), ("fill", 0)), id="open"),
    pytest.param((ENCRYPTED, ("sums", 1), ("scores", 0)), id="encrypted", marks=pytest.mark.seal),
    pytest.param((RANDOMISED, ("labels", 0), ("scores", 0)), id="randomised"),
]
CLIENTS = "bank", "telecom"


class Federation:
    """A run whose parties are started again, with --resume, whenever a fault ends them.

    A test sets `ask`, which makes each exchange of a client, or `serve`, which handles it.
    """

    def __init__(self, folder, monkeypatch, transport, settings, release, upload):
        self.release, self.upload, self.failures = release, upload, []
        self.answers = defaultdict(list)  # all that the server gave, by (client, kind, step)
        self.computed = record_releases(monkeypatch)
        self.serve = handle = self.handle = Server.handle
        self._transport = transport
        self._parties = Threads(write_federation(folder / "files", rows=200), folder, settings)
        converse = Client.converse

        def conversing(client):
            conversation, answer = converse(client), None
            with suppress(StopIteration):
                while True:
                    answer = yield from self.ask(client, conversation.send(answer))

        def recording(server, client, message):
            if (answer := handle(server, client, message)) is not None:
                self.answers[client, *place(message)].append(content(answer))
            return answer

        self.serve = self.handle = recording
        monkeypatch.setattr(Client, "converse", conversing)
        monkeypatch.setattr(Server, "handle", lambda *arguments: self.serve(*arguments))

    @staticmethod
    def ask(client, request):
        return (yield request)

    def run(self):
        """The result of a run that lost nothing, and computed nothing twice."""
        parties = self._parties
        if self._transport == "memory":
            config, out = parties.config({"network.transport": "memory"}), parties.folder / "run"
            result = self._persist(lambda resume: simulate(config, out, resume).as_dict())
        else:
            starts = [lambda resume: finish(parties.serve(resume=resume))]
            starts += [
                lambda r, name=name: finish(parties.join(name, resume=r)) for name in CLIENTS
            ]
            result = finish(*(background(self._persist, start) for start in starts))
        assert set(Counter(release[:2] for release in self.computed).values()) == {1}
        assert [party["steps_skipped"] for party in result["parties"].values()] == [0] * 3
        assert result["privacy"]["epsilon"] == pytest.approx(8, rel=0.01)
        assert result["test"]["auc"] > 0.6
        return result

    def _persist(self, start):
        for attempt in range(8):
            try:
                return start(attempt > 0)
            except (Killed, ProtocolError) as error:
                self.failures.append(str(error))
        raise AssertionError(f"the run does not finish: {self.failures}")


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(params=["memory", pytest.param("grpc", marks=pytest.mark.slow)])
def federation(request, protocol, tmp_path, monkeypatch):
    return Federation(tmp_path, monkeypatch, request.param, *protocol)


def place(message):
    return message.kind, message.step


def padded(message, entries):
    return dataclasses.replace(message, tensors={"more": torch.zeros(entries, dtype=torch.uint8)})


def entries(message):
    return sum(tensor.numel() for tensor in message.tensors.values())


@pytest.mark.slow
def test_a_run_resumes_after_either_side_dies_with_an_answer_on_its_way(federation):
    release, upload = federation.release, federation.upload
    doomed = {(party, where) for party in ("server", "bank") for where in (release, upload)}

    def die(party, client, message):
        if client == "bank" and (party, place(message)) in doomed:
            doomed.remove((party, place(message)))
            raise Killed(party)

    def serve(server, client, message):
        if (answer := federation.handle(server, client, message)) is not None:
            die("server", client, message)
        return answer

    def ask(client, request):
        answer = yield request
        die("bank", client.name, request)
        return answer

    federation.serve, federation.ask = serve, ask
    federation.run()
    assert Counter(federation.failures)["server"] == 2
    assert Counter(federation.failures)["bank"] >= 1  # it need not repeat a stored upload
    first, *again = federation.answers["bank", *release]
    assert again == [first] * len(again) != []


@pytest.mark.slow
def test_a_retry_gets_the_logged_answer(federation):
    def ask_twice(client, request):
        if client.manifest is not None:
            yield request
        return (yield request)

    federation.ask = ask_twice
    federation.run()
    assert not federation.failures
    for (_, kind, _), answers in federation.answers.items():
        assert len(set(answers)) == 1 or kind == "targets"  # an encryption, which is no release
    assert [len(federation.answers[name, *federation.release]) for name in CLIENTS] == [2, 2]


@pytest.mark.slow
def test_each_side_bounds_a_message_by_the_plan_before_it_reads_it(federation):
    requests, answers = {federation.upload, federation.release}, {federation.release}

    def serve(server, client, message):
        if server.side and message.tensors and message.kind != "ids":
            # A request for sums may be for fewer than the plan allows.
            most = 2**23 if message.kind == "sums" else entries(message)
            assert server.limit(client, message.kind) <= most
            assert server.limit(client, "unheard-of") == 0
        answer = federation.handle(server, client, message)
        limits[client] = server.limit
        if answer and answer.tensors and client == "bank" and place(message) in answers:
            answers.remove(place(message))
            return padded(answer, entries(answer) + 1)
        return answer

    def ask(client, request):
        if client.name == "bank" and place(request) in requests:
            requests.remove(place(request))
            request = padded(request, limits["bank"]("bank", request.kind) + 1)
        answer = yield request
        if client.manifest is not None and answer.tensors:
            assert (client.limit(answer.kind), client.limit("unheard-of")) == (entries(answer), 0)
        return answer

    limits = {}
    federation.serve, federation.ask = serve, ask
    federation.run()
    assert ["the plan allows" in failure for failure in federation.failures] == [True] * 3


@pytest.mark.slow
def test_a_message_outside_the_plan_is_refused_and_charges_nothing(federation):
    (kind, _), forged = federation.release, []

    def serve(server, client, message):
        if place(message) == federation.release and not forged:
            forged.extend([dataclasses.replace(message, step=1000), Message("loss")])
            forged.append(Message("final", 0, {"pid": 1, "device": "cpu", "peak_memory_bytes": 0}))
            charged = server.releases.charged
            for bad in forged:
                with suppress(ProtocolError):
                    federation.handle(server, client, bad)
                    raise AssertionError(f"a {bad.kind!r} message was taken")
            assert server.releases.charged == charged
        return federation.handle(server, client, message)

    federation.serve = serve
    federation.run()
    assert (forged[0].kind, federation.failures) == (kind, [])
