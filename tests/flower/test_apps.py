"""Both apps in one process, with threads in place of Flower's SuperNodes."""

import json
import logging
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from dpzv.config import load_config
from dpzv.errors import RunError
from dpzv.flower import client_app, server_app
from dpzv.flower.messages import RunFailed
from dpzv.flower.run import Launches
from dpzv.runs.progress import Progress
from dpzv.vertical.open.client import Training
from dpzv.vertical.server import Server

# Far below the default network.timeout, which is what ends a run that nobody watches.
PROMPTLY = 120


class ThreadGrid:
    """Each node is a node config, or the reason that Flower gives in place of its answers."""

    def __init__(self, nodes):
        self.nodes = dict(enumerate(nodes, start=10))
        self.sent, self.replies, self.threads = [], {}, []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,) = messages
        message.metadata.__dict__["_message_id"] = message.object_id
        self.sent.append(message)
        self.threads.append(threading.Thread(target=self.deliver, args=(message,), daemon=True))
        self.threads[-1].start()
        return [message.metadata.message_id]

    def pull_messages(self, ids):
        return [self.replies[key] for key in ids if key in self.replies]

    def deliver(self, message):
        node = message.metadata.dst_node_id
        if isinstance(self.nodes[node], str):
            reply = Message(Error(1, self.nodes[node]), reply_to=message)
        else:
            reply = client_app(message, Context(1, node, self.nodes[node], RecordDict(), {}))
        self.replies[message.metadata.message_id] = reply

    def run(self, run_config):
        """Every ClientApp must end with the run, or its SuperNode would stay busy."""
        deadline = time.monotonic() + PROMPTLY
        try:
            server_app(self, Context(1, 1, {}, RecordDict(), run_config))
        finally:
            for thread in self.threads:
                thread.join(max(deadline - time.monotonic(), 0))
            assert time.monotonic() < deadline

    def words(self):
        return [reply.content["dpzv"]["word"] for reply in self.replies.values()]


@pytest.fixture(autouse=True)
def as_flower_task(monkeypatch):
    for name in "_task_id", "_run_id", "_node_id":
        monkeypatch.setattr(TaskIdentity, name, 1)
    logger = logging.getLogger("dpzv")
    for name in "handlers", "propagate":
        monkeypatch.setattr(logger, name, getattr(logger, name))
    level = logger.level
    yield
    logger.setLevel(level)


def failure_log(grid, run_config, capsys):
    with pytest.raises(RunFailed, match=r"^the dpzv run failed, and its log says why$"):
        grid.run(run_config)
    log = "".join(capsys.readouterr())
    assert "Traceback" not in log
    return log


def at_banks_step(monkeypatch, step, act):
    """Call `act` in the bank's thread, before it uploads for this step."""
    start, inputs, banks = Training.__init__, Training.inputs, []

    def started(training, name, *arguments):
        start(training, name, *arguments)
        banks.extend([training] * (name == "bank"))

    def act_first(training):
        if training in banks and training.step == step:
            act()
        return inputs(training)

    monkeypatch.setattr(Training, "__init__", started)
    monkeypatch.setattr(Training, "inputs", act_first)


def test_a_missing_client_is_named(run_config, node_configs, capsys):
    grid = ThreadGrid([node_configs["bank"], {"dpzv.name": "telekom"}, {}, "no module 'dpzv'"])
    log = failure_log(grid, run_config | {"wait": 3}, capsys)
    assert "no SuperNode has answered as client 'telecom' within 3 s" in log
    assert "SuperNode 11 is named 'telekom'" in log
    assert "SuperNode 12 has no dpzv.name" in log
    assert "SuperNode 13 could not run the app. Flower reports: no module 'dpzv'" in log
    assert not Path(run_config["out"]).exists()


def test_two_nodes_cannot_share_a_name(run_config, node_configs, capsys):
    grid = ThreadGrid([node_configs["bank"], node_configs["bank"]])
    assert "are both named 'bank'" in failure_log(grid, run_config, capsys)


def test_a_clients_failure_ends_the_run_and_its_text_stays_home(run_config, node_configs, capsys):
    node_configs["bank"]["dpzv.id"] = "account"
    grid = ThreadGrid(node_configs.values())
    log = failure_log(grid, run_config, capsys)
    assert "error: client 'bank' failed" in log
    assert "'account'" in log
    assert "bad-input" in grid.words()
    assert set(grid.words()) <= {"bank", "telecom", "bad-input", "failed"}


def test_the_handshake_reports_a_difference(run_config, node_configs, capsys):
    grid = ThreadGrid(node_configs.values())
    log = failure_log(grid, run_config | {"set": "train.directions=4"}, capsys)
    assert "refused client 'telecom': the setting train.directions is 4 at the server" in log
    assert "error: client 'telecom' failed" in log


def test_a_servers_failure_frees_the_clients_and_tells_them_nothing(
    run_config, node_configs, capsys, monkeypatch
):
    def fail(*_):
        raise RunError("the loss is 0.123")

    monkeypatch.setattr(Server, "handle", fail)
    log = failure_log(ThreadGrid(node_configs.values()), run_config, capsys)
    assert log.count("0.123") == 1
    assert log.count("the server refused this client: the Flower run has ended early") == 2


def test_a_stopped_run_frees_a_client_that_is_slow_to_notice(
    run_config, node_configs, capsys, monkeypatch
):
    def stop_run():
        signal.raise_signal(signal.SIGINT)  # as Flower does on `flwr stop`
        time.sleep(2)

    at_banks_step(monkeypatch, 1, stop_run)
    log = failure_log(ThreadGrid(node_configs.values()), run_config, capsys)
    assert "error: the run was stopped" in log
    assert "refused client 'bank': the Flower run has ended early" in log


@pytest.mark.slow
def test_a_broken_run_resumes(run_config, node_configs, capsys, monkeypatch):
    def break_bank():
        raise MemoryError("row c00017")

    grid = ThreadGrid(node_configs.values())
    with monkeypatch.context() as patch:
        at_banks_step(patch, 3, break_bank)
        with pytest.raises(RunFailed):
            grid.run(run_config)
    assert set(grid.words()) <= {"bank", "telecom", "bad-input", "failed"}
    assert "start the run again with resume=true" in capsys.readouterr().out

    again = ThreadGrid(node_configs.values())
    assert "already holds a run" in failure_log(again, run_config, capsys)
    assert not again.sent

    resumed = ThreadGrid([*node_configs.values(), {"dpzv.name": "bystander"}])
    resumed.run(run_config | {"resume": True})
    assert "bank resuming at step 3" in capsys.readouterr().err
    assert sorted(resumed.words()) == ["bank", "bystander", "finished", "finished", "telecom"]
    result = json.loads((Path(run_config["out"]) / "result.json").read_text())
    assert result["parties"]["bank"]["steps"] == result["parties"]["telecom"]["steps"] > 3


def sealed_nodes(node_configs, federation, caps):
    """The bank takes the method from the server. The telecom insists on it, and states caps."""
    own = {"data": str(federation.parent / "telecom.csv"), "config": "", "method": "sealed", **caps}
    telecom = node_configs["telecom"] | {f"dpzv.{key}": value for key, value in own.items()}
    return ThreadGrid([node_configs["bank"], telecom])


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels", ["randomised", pytest.param("encrypted", marks=pytest.mark.seal)]
)
def test_a_sealed_run_keeps_within_a_nodes_cap(run_config, node_configs, federation, labels):
    grid = sealed_nodes(node_configs, federation, {"sealed.max_bits_per_row": 4})
    grid.run(run_config | {"set": f"method=sealed sealed.labels={labels} privacy.epsilon=4"})
    assert sorted(grid.words()) == ["bank", "finished", "finished", "telecom"]
    result = json.loads((Path(run_config["out"]) / "result.json").read_text())
    assert result["parties"]["telecom"]["disclosed_bits_per_row"] == 4
    assert result["test_refit"]["auc"] > 0.75


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("method=frozen", "the server asks for method = 'frozen'"),
        ("method=sealed sealed.labels=randomised sealed.bits=5", "above its cap of 4"),
    ],
)
def test_a_sealed_node_refuses_to_reveal_more(
    run_config, node_configs, federation, capsys, asked, message
):
    grid = sealed_nodes(node_configs, federation, {"sealed.max_bits_per_row": 4})
    log = failure_log(grid, run_config | {"set": asked}, capsys)
    assert message in log
    assert "error: client 'telecom' failed" in log


@pytest.mark.parametrize(
    ("on_lost", "steps", "ends"), [("stop", 5, True), ("continue", 0, True), ("continue", 5, False)]
)
def test_a_crash_ends_the_run_unless_the_others_may_go_on(federation, on_lost, steps, ends):
    config = load_config(federation, {"network.on_lost": on_lost})
    with Launches(ThreadGrid(["the ClientApp crashed"]), {"bank": 10}, config, False) as launches:
        launches.note(Progress("training", steps, 32, None))
        launches.start()
    assert not launches.running
    with pytest.raises(RunError, match="client 'bank' failed") if ends else nullcontext():
        launches.check()
