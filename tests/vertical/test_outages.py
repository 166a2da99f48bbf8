"""Broken links, clients that leave, and a server that fails."""

import json
import threading

import pytest
from threads import DEADLINE, Relay, die_after, finish, until

from dpzv.errors import InputError, RunError
from dpzv.runs.process import Interrupted
from dpzv.transport.grpc_server import GrpcServer
from dpzv.vertical.open.server import OpenServer
from dpzv.vertical.server import Server

pytestmark = pytest.mark.slow

CLIENTS = "bank", "telecom"
NOISY_UPLOADS = {"upload.epsilon": 8.0} | {
    f"clients.{name}.columns.x{column}.range": [-5.0, 5.0]
    for name in CLIENTS
    for column in range(4)
}


def applied(parties, client):
    lines = (parties.files(client) / "applied.log").read_text().splitlines()[1:]
    return [int(line.split()[0]) for line in lines]


@pytest.fixture
def lose_bank(parties, monkeypatch):
    """Start a run in which the bank leaves after three steps, and its deadline then passes."""
    die_after(monkeypatch, "bank", 3)
    gone, stalled_for = threading.Event(), GrpcServer.stalled_for

    # The deadline is short, so on a busy machine it must not count for a client that is only slow.
    def stalled_once_gone(grpc_server, client):
        return stalled_for(grpc_server, client) if gone.is_set() and client == "bank" else 0.0

    monkeypatch.setattr(GrpcServer, "stalled_for", stalled_once_gone)

    def start(on_lost):
        parties.settings |= {"network.on_lost": on_lost, "train.max_staleness": 1}
        server = parties.serve({"network.timeout": 0.5})
        bank, telecom = map(parties.join, CLIENTS)
        assert isinstance(bank.exception(DEADLINE), Interrupted)
        until(lambda: len(applied(parties, "telecom")) == 5)
        gone.set()
        return server, telecom

    return start


def test_a_client_reconnects_and_each_reply_is_computed_and_applied_once(
    parties, monkeypatch, logs
):
    handle = Server.handle
    cuts = {("ids", 0), ("offer", 0), ("fill", 0), ("step", 2), ("step", 9), ("final", 16)}

    def lose_the_answer(run, client, message):
        answer = handle(run, client, message)
        if client == "bank" and answer is not None and (message.kind, message.step) in cuts:
            cuts.remove((message.kind, message.step))
            relay.cut()
        return answer

    monkeypatch.setattr(Server, "handle", lose_the_answer)
    parties.settings |= {"train.batch_size": 53, "train.epochs": 2}  # 16 steps
    with Relay(parties.endpoint.address) as relay:
        bank = parties.join("bank", endpoint=relay.endpoint)
        result = finish(parties.serve(), bank, parties.join("telecom"))
    assert not cuts
    assert applied(parties, "bank") == list(range(16))
    assert result["parties"]["bank"]["steps_skipped"] == 0
    rows = map(json.loads, (parties.files("server") / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row.get("client") == "bank"] == list(range(16))


def test_a_client_gone_for_good_ends_the_run_by_name_and_resumably(parties, lose_bank, monkeypatch):
    for party in lose_bank("stop"):
        with pytest.raises(RunError, match=r"client 'bank' has not been heard from for 0\.5 s"):
            finish(party)
    assert not (parties.out("server") / "result.json").exists()
    monkeypatch.undo()
    result = parties.run(resume=True)
    for name in CLIENTS:
        assert applied(parties, name) == list(range(result["plan"]["schedule"]["steps"]))


def test_by_option_the_others_go_on_with_its_last_embeddings(lose_bank, logs):
    result = finish(*lose_bank("continue"))
    bank, telecom = (result["parties"][name] for name in CLIENTS)
    assert (bank["lost"], bank["steps"]) == (True, 3)
    assert (telecom["lost"], telecom["steps"]) == (False, result["plan"]["schedule"]["steps"])
    assert result["test_refit"]["auc"] > 0.6
    assert result["privacy"]["epsilon"] < 8
    assert "client 'bank' has not been heard from" in logs.text


def test_a_client_that_was_given_up_may_rejoin(parties, lose_bank, monkeypatch):
    die_after(monkeypatch, "telecom", 9)
    server, telecom = lose_bank("continue")
    assert isinstance(telecom.exception(DEADLINE), Interrupted)
    monkeypatch.setattr(GrpcServer, "stalled_for", lambda grpc_server, client: 0.0)
    bank = parties.join("bank", resume=True)
    until(lambda: len(applied(parties, "bank")) > 3)
    result = finish(server, bank, parties.join("telecom", resume=True))
    assert not result["parties"]["bank"]["lost"]
    assert applied(parties, "bank") == list(range(result["plan"]["schedule"]["steps"]))


@pytest.mark.parametrize("on_lost", ["stop", "continue"])
def test_clients_that_never_come_end_the_run_before_it_spends(parties, on_lost):
    with pytest.raises(RunError, match="client 'bank' has not been heard from"):
        finish(parties.serve({"network.timeout": 0.2, "network.on_lost": on_lost}))
    assert not list(parties.files("server").glob("ledger*"))


@pytest.mark.parametrize(
    "settings", [{"method": "split"}, NOISY_UPLOADS], ids=["split", "noisy uploads"]
)
def test_clients_wait_out_a_failed_server_and_never_see_its_error(
    parties, monkeypatch, logs, settings
):
    parties.settings |= settings
    handle = OpenServer.handle

    def fail_once(server, client, message):
        if (message.kind, message.step) == ("step", 5):
            monkeypatch.setattr(OpenServer, "handle", handle)
            raise FloatingPointError("the loss of row c00042 overflowed")
        return handle(server, client, message)

    monkeypatch.setattr(OpenServer, "handle", fail_once)
    with Relay(parties.endpoint.address) as relay:
        clients = [parties.join(name, endpoint=relay.endpoint) for name in CLIENTS]
        with pytest.raises(FloatingPointError):
            finish(parties.serve(), *clients)
        result = finish(parties.serve(resume=True), *clients)
    assert b"overflowed" not in relay.down
    assert "overflowed" not in logs.text
    assert all(result["parties"][name]["steps_skipped"] == 0 for name in CLIENTS)


def test_a_run_beyond_the_lifetime_budget_is_refused_before_it_listens(parties, logs):
    parties.settings |= {
        "privacy.ledger": str(parties.folder / "budget.jsonl"),
        "privacy.lifetime_epsilon": 10.0,
        "privacy.lifetime_delta": 1e-4,
    }
    parties.run()
    parties.folder /= "second"
    logs.clear()
    with pytest.raises(InputError, match="lifetime"):
        finish(parties.serve())
    assert "listening on" not in logs.text
