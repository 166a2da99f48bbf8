"""Deadlines measure progress, and idle calls keep no client out."""

import itertools
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from threads import DEADLINE, background, until
from transport.echo import Echo, call, serving

from dpzv.errors import RunError
from dpzv.transport import codec, grpc_client, wire_pb2
from dpzv.transport.channel import NAME_KEY, Address
from dpzv.transport.deadlines import Deadline
from dpzv.transport.grpc_client import Stream
from dpzv.transport.grpc_server import GrpcServer
from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.serve import ClientGone, wait_for_clients

HELLO = Message("hello")
DIRECT = [("grpc.enable_http_proxy", 0)]
EXCHANGE = f"/{codec.SERVICE}/{codec.METHOD}"
FULL = bytes(codec.FRAME_DATA)
BANK = SimpleNamespace(awaited=lambda: ["bank"], purpose="train")


def longest_wait(events):
    """The most that a deadline has run, if each event takes a second."""
    now, longest = 0, 0
    deadline = Deadline(lambda: now)

    def tick():
        nonlocal now, longest
        now += 1
        longest = max(longest, deadline.elapsed)

    for event in ["connect", HELLO, *events]:
        if event == "connect":
            deadline.connected()
        elif isinstance(event, Message):
            tick()
            deadline.answered(event)
        else:
            list(deadline.watching("up", (tick() or frame for frame in event)))
    return longest


STEPS = [Message("step", step) for step in range(5)]


@pytest.mark.parametrize(
    ("events", "seconds"),
    [
        (STEPS, 1),
        ([[FULL] * 9, Message("fill"), [FULL] * 9], 1),
        ([*STEPS, "connect", HELLO, *STEPS, Message("step", 5), "connect", HELLO, *STEPS], 1),
        ([[FULL] * 5, "connect", HELLO, [FULL] * 9, "connect", HELLO, [FULL] * 12], 1),
        ([HELLO] * 9, 9),
        ([[b"x"] * 9], 9),
        (STEPS * 3, 10),
        ([*STEPS, *["connect", HELLO, *STEPS] * 3], 1),
        (["connect", HELLO] * 12, 9),
        (["connect", HELLO, [FULL] * 2] * 7, 9),
    ],
    ids=[
        "steps",
        "slow uploads",
        "catching up",
        "a broken slow upload",
        "greetings",
        "a trickle",
        "retries",
        "three crashes in a row",
        "reconnections",
        "an upload that always breaks",
    ],
)
def test_only_progress_renews_a_deadline(events, seconds):
    assert longest_wait(events) == seconds


@contextmanager
def raw_stream(address, name="bank"):
    outbox = queue.SimpleQueue()
    with grpc.insecure_channel(str(address), DIRECT) as channel:
        method = channel.stream_stream(EXCHANGE)
        yield outbox.put, method(iter(outbox.get, None), DEADLINE, [(NAME_KEY, name)])
        outbox.put(None)


@pytest.mark.parametrize("habit", ["greets", "trickles", "repeats a costly message"])
def test_the_server_gives_up_on_a_client_that_talks_without_progress(habit):
    service, again = Echo(), codec.encode(HELLO)[0]
    if habit == "repeats a costly message":
        service.handle = lambda client, message: time.sleep(0.1) or message
    with serving(service) as server, raw_stream(server.address) as (send, answers):
        send(again)
        next(answers)
        if habit == "trickles":
            head = wire_pb2.Frame(kind="fill", tensors=[{"name": "t", "shape": [10**6]}])
            send(head.SerializeToString())
            again = wire_pb2.Frame(data=b"x").SerializeToString()
        send(again)
        until(lambda: server.deadlines["bank"].heard)
        waiting = background(wait_for_clients, server, BANK, 0.3)
        until(lambda: send(again) or waiting.done())
    with pytest.raises(ClientGone, match=r"'bank' has made no progress for 0\.3 s"):
        waiting.result()


def test_a_client_hears_why_the_run_ended_in_the_middle_of_an_upload():
    head = wire_pb2.Frame(kind="fill", tensors=[{"name": "t", "shape": [10**6]}])
    with serving(Echo()) as server, raw_stream(server.address) as (send, answers):
        send(head.SerializeToString())
        until(lambda: server.deadlines["bank"].heard)
        background(server.stop, "a reason")
        until(lambda: send(wire_pb2.Frame(data=b"x").SerializeToString()) or answers.done())
        assert (answers.code().name, answers.details()) == ("ABORTED", "a reason")


@pytest.fixture
def clock(monkeypatch):
    """The server's clock, which only the test moves."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(GrpcServer, "_clock", lambda server: clock.now)
    return clock


@pytest.mark.parametrize(("steps", "minutes"), [(range(20), 1), ([0] * 20, 19)])
def test_a_client_that_computes_for_long_stays_while_its_reports_advance(clock, steps, minutes):
    waits = []
    with serving(Echo()) as server:
        stream = Stream(server.address, "bank", None, DEADLINE)
        stream.ask(HELLO, lambda kind: 0)
        for step in steps:
            clock.now += 60
            waits.append(server.stalled_for("bank"))
            stream.ask(Message("progress", step), lambda kind: 0)
        stream.close()
    assert max(waits) // 60 == minutes


@pytest.mark.slow
def test_hundreds_of_megabytes_on_a_slow_link_are_no_stall(clock, monkeypatch):
    words = torch.arange(300 * 2**17).view(torch.uint64).view(300, -1)  # 300 MiB
    parse, waits = codec._parse, []

    def a_second_for_each_frame(frame):
        clock.now += 1
        waits.append(server.stalled_for("bank"))
        return parse(frame)

    monkeypatch.setattr(codec, "_parse", a_second_for_each_frame)
    with serving(Echo(most=words.numel())) as server:
        (answer,) = call(server.address, Message("sums", tensors={"words": words}))
    assert torch.equal(answer.words("words", words.shape), words)
    assert clock.now == 600
    assert max(waits) < 100  # the server cannot see the client read what the link has buffered


def test_a_client_that_does_not_read_a_long_answer_is_given_up():
    service = Echo()
    service.handle = lambda client, message: Message("hello", tensors={"t": torch.ones(2**24)})
    with serving(service) as server, raw_stream(server.address) as (send, answers):
        send(codec.encode(HELLO)[0])
        next(answers)
        with pytest.raises(ClientGone, match="'bank'"):
            wait_for_clients(server, BANK, 0.3)


@pytest.mark.parametrize("moment", range(12))
def test_ctrl_c_at_any_call_or_return_of_the_wait_leaves_the_lock_free(moment):
    moments = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "return") and next(moments) == moment:
            raise KeyboardInterrupt  # which also ends the profiling

    def wait():
        sys.setprofile(interrupt)
        wait_for_clients(server, BANK, DEADLINE)

    with serving(Echo()) as server:
        with pytest.raises(KeyboardInterrupt):
            wait()
        free = server.lock.acquire(blocking=False)
        server.lock.release()
    assert free


def test_a_client_that_was_given_up_must_come_back_on_a_new_link():
    with serving(Echo()) as server:
        stream = Stream(server.address, "bank", None, DEADLINE)
        stream.ask(HELLO, lambda kind: 0)
        server.deadlines["bank"].expired = True
        with pytest.raises(ProtocolError, match="has given up on this client"):
            stream.ask(HELLO, lambda kind: 0)
        stream.close()
        assert call(server.address, returning=True)


class Gate(Echo):
    """The bank's requests wait until the telecom has said goodbye."""

    def handle(self, client, message):
        self.heard.append((client, message.kind))
        return message if client == "telecom" or ("telecom", "bye") in self.heard else None


@pytest.mark.parametrize("understands_notices", [True, False])
def test_a_client_waits_for_as_long_as_a_slower_one_makes_progress(
    monkeypatch, understands_notices
):
    monkeypatch.setattr("dpzv.transport.grpc_server._NOTICE_SECONDS", 0.0)
    service = Gate()
    with serving(service) as server:
        slow = Stream(server.address, "telecom", None, DEADLINE)
        if understands_notices:
            stream = Stream(server.address, "bank", None, DEADLINE)
            bank = background(stream.ask, HELLO, lambda kind: 0)
            until(lambda: service.heard)
            time.sleep(0.6)
            assert not stream.advanced  # no notice comes without progress
            slow.ask(HELLO, lambda kind: 0)
            until(lambda: stream.advanced)
            slow.ask(Message("bye"), lambda kind: 0)
            assert bank.result(DEADLINE).kind == "hello"
            stream.close()
        else:
            with raw_stream(server.address) as (send, answers):
                send(codec.encode(HELLO)[0])
                until(lambda: service.heard)
                slow.ask(HELLO, lambda kind: 0)
                before = server.stalled_for("bank")
                time.sleep(0.6)
                assert server.stalled_for("bank") < before + 0.5  # it stands still during the wait
                slow.ask(Message("bye"), lambda kind: 0)
                assert next(answers) == codec.encode(HELLO)[0]
        slow.close()


def test_a_server_that_is_up_and_never_answers_is_given_up_with_the_true_time(monkeypatch):
    monkeypatch.setattr(grpc_client, "_answer_timeout", lambda timeout: 0.5)
    with serving(Gate()) as server:
        started = time.monotonic()
        with pytest.raises(RunError, match="'bank' has had no answer for") as caught:
            call(server.address)
        assert 0.5 <= stated(caught, "for") <= time.monotonic() - started + 0.05


def stated(caught, word):
    return float(re.search(rf" {word} ([\d.]+) s", str(caught.value))[1])


# It needs no torch, so it starts quickly. A "fill" keeps the interpreter, as private matching does.
BARE_SERVER = """
import ctypes, sys, grpc
from concurrent.futures import ThreadPoolExecutor
def echo(frames, context):
    for frame in frames:
        ctypes.PyDLL(None).sleep(5 * (b"fill" in frame))
        yield frame
service, method = sys.argv[1:]
server = grpc.server(ThreadPoolExecutor(2))
methods = {method: grpc.stream_stream_rpc_method_handler(echo)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_client_outwaits_a_busy_server_and_gives_up_on_a_paused_one():
    command = [sys.executable, "-c", BARE_SERVER, codec.SERVICE, codec.METHOD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        moments = []

        def converse():
            yield HELLO
            yield Message("fill")
            server.send_signal(signal.SIGSTOP)
            moments.append(time.monotonic())
            while True:
                yield HELLO

        try:
            address = Address("127.0.0.1", int(server.stdout.readline()))
            caller = SimpleNamespace(name="bank", limit=lambda kind: 0, converse=converse)
            with pytest.raises(RunError, match="does not respond, as if paused") as caught:
                grpc_client.run_client(caller, address, None, 0.5, False, lambda: False)
        finally:
            server.kill()
    assert len(moments) == 1
    assert 0.5 < stated(caught, "after") <= time.monotonic() - moments[0] + 0.05


@pytest.mark.parametrize(
    "path", ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch", EXCHANGE]
)
def test_calls_that_send_nothing_keep_neither_clients_nor_probes_out(path):
    ended = threading.Event()

    def nothing():
        ended.wait(DEADLINE)
        yield from ()

    with serving(Echo()) as server, grpc.insecure_channel(str(server.address), DIRECT) as channel:
        method = channel.stream_stream(path)
        calls = [method(nothing(), metadata=[(NAME_KEY, "bank")]) for _ in range(60)]
        until(lambda: sum(c.done() for c in calls) >= 60 - 18)
        assert call(server.address)
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        watch = health.Watch(request, timeout=DEADLINE)
        assert health.Check(request, timeout=DEADLINE).status == next(watch).status == 1
        assert not all(c.done() for c in calls)
        background(server.stop)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        ended.set()
