"""Starting the parties, and what they compare before anything is spent."""

import os
import re
import socket

import pytest
from threads import DEADLINE, Relay, finish, until

from dpzv.cli import app
from dpzv.errors import InputError
from dpzv.transport.grpc_client import Stream
from dpzv.transport.messages import Message

pytestmark = pytest.mark.slow

CLIENTS = "bank", "telecom"


@pytest.mark.parametrize("order", ["bank telecom server", "telecom server bank"])
def test_parties_start_in_any_order(parties, logs, order):
    started = {}
    for party in order.split():
        started[party] = parties.serve() if party == "server" else parties.join(party)
        if party != "bank" or "server" not in started:
            sign = "listening on" if party == "server" else "no link to the server"
            until(
                lambda party=party, sign=sign: any(
                    r.name == f"dpzv.{party}" and sign in r.getMessage() for r in logs.records
                )
            )
    result = finish(started.pop("server"), *started.values())
    steps = result["plan"]["schedule"]["steps"]
    assert [result["parties"][name]["steps"] for name in CLIENTS] == [steps, steps]
    assert result["test_refit"]["auc"] > 0.6
    assert "ended before its work did" not in logs.text


def test_a_party_opens_no_file_and_runs_no_code_of_another(parties, tmp_path):
    # Opening a pipe that has no writer blocks, so a party that tried would never finish.
    pipe, code = tmp_path / "pipe.csv", tmp_path / "foreign.py"
    os.mkfifo(pipe)
    code.write_text("raise SystemExit('this code belongs to another party')")
    foreign = {
        name: {f"clients.{name}.data": str(pipe), f"clients.{name}.encoder": f"{code}:build"}
        for name in CLIENTS
    }
    servers = {"server.data": str(pipe), "model.head": f"{code}:build"}
    with Relay(parties.endpoint.address) as relay:
        result = finish(
            parties.serve(foreign["bank"] | foreign["telecom"]),
            parties.join("bank", servers | foreign["telecom"], endpoint=relay.endpoint),
            parties.join("telecom", servers | foreign["bank"]),
        )
    assert result["rows"]["train"] > 0
    assert str(tmp_path).encode() not in relay.up + relay.down
    for name in CLIENTS:
        assert [path.name for path in parties.out(name).iterdir()] == [name]


def test_the_commands_log_lines_with_time_and_party(parties, capsys):
    finish(*(parties.command(p, "--out", parties.out(p)) for p in ("server", *CLIENTS)))
    printed = capsys.readouterr()
    # Three parties share one stream here, so a line's end may come after another's start.
    lines = [line for line in printed.err.splitlines() if line]
    stamp = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} (\w+) "
    assert all(re.match(stamp, line) for line in lines)
    assert set(re.findall(stamp, printed.err)) == {"server", *CLIENTS}
    assert "WITHOUT encryption" in printed.err
    assert "private head" in printed.out


def test_a_mismatch_is_named_on_both_sides_and_the_server_waits_for_the_fix(parties, logs):
    server = parties.serve()
    with pytest.raises(InputError, match=r"privacy\.epsilon is 8\.0 at the server and 2\.0 at the"):
        finish(parties.join("bank", {"privacy.epsilon": 2.0, "train.directions": 3}))
    assert "refused client 'bank': the setting privacy.epsilon" in logs.text
    assert "train.directions" not in logs.text
    with pytest.raises(InputError, match=r"data\.matching is 'plain' at the server and 'psi'"):
        finish(parties.join("bank", {"data.matching": "psi"}))
    with pytest.raises(InputError, match="started to train and the client to check"):
        finish(parties.command("bank", "--check"))
    stream = Stream(parties.endpoint.address, "telecom", None, DEADLINE)
    with pytest.raises(InputError, match="protocol version is 1 at the server and 2 at the client"):
        stream.ask(Message("hello", fields={"protocol": 2, "unheard of": 1}), lambda kind: 0)
    stream.close()
    assert not (parties.files("server") / "ledger.jsonl").exists()
    assert finish(server, *map(parties.join, CLIENTS))["privacy"]["epsilon"] <= 8


def test_a_busy_port_spends_nothing_and_leaves_the_folder_usable(parties):
    with (
        socket.create_server(parties.endpoint.address),
        pytest.raises(InputError, match="already in use"),
    ):
        finish(parties.serve())
    assert [path.name for path in parties.files("server").iterdir()] == ["lock"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--name bank --out run", "either --certs DIR"),
        ("--name bank --out run --insecure --certs certs", "but not both"),
        ("--name bank --out run --certs nowhere", "cannot read nowhere/ca.pem"),
        ("--name shop --out run --insecure", "'shop' is an unknown client name"),
        ("--name bank --insecure", "give --out"),
        ("--name bank --out run --insecure --resume", "no run to resume"),
        ("--name bank --out run --insecure --resume --check", "at most one of"),
    ],
)
def test_a_wrong_command_line_is_refused_before_dialling(parties, monkeypatch, options, message):
    monkeypatch.chdir(parties.folder)
    words = ["client", str(parties.path), "--server", str(parties.endpoint.address)]
    with pytest.raises(InputError, match=message):
        app([*words, *options.split()], standalone_mode=False)
