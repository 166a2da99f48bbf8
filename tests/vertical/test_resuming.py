"""What `--resume` accepts and refuses, on copies of one run that stopped half way."""

import shutil

import pandas as pd
import pytest
from federations import write_federation
from threads import DEADLINE, Threads, die_after, finish, until

from dpzv.errors import InputError
from dpzv.runs.process import Interrupted
from dpzv.vertical.simulation import simulate

pytestmark = pytest.mark.slow

CLIENTS = "bank", "telecom"


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    config = Threads(write_federation(folder / "files"), folder).config(
        {"network.transport": "memory"}
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        die_after(monkeypatch, "bank", 6)
        with pytest.raises(Interrupted):
            simulate(config, folder / "run")
    return folder / "run"


@pytest.fixture
def stopped(parties, stopped_run):
    for party in "server", *CLIENTS:
        shutil.copytree(stopped_run / party, parties.files(party))
    shutil.copy(stopped_run / "config.resolved.toml", parties.out("server"))
    return parties


def start(parties, party, settings=None, resume=True):
    if party == "server":
        return parties.serve(settings, resume)
    return parties.join(party, settings, resume)


def test_a_run_goes_on_with_moved_files_and_a_finished_one_stays_as_it_is(stopped):
    stopped.path = stopped.path.parent.rename(stopped.folder / "moved") / stopped.path.name
    result = stopped.run(resume=True)
    steps = result["plan"]["schedule"]["steps"]
    assert [result["parties"][name]["steps"] for name in CLIENTS] == [steps, steps]
    ledger = (stopped.files("server") / "ledger.jsonl").read_bytes()
    assert stopped.run(resume=True) == result
    assert (stopped.files("server") / "ledger.jsonl").read_bytes() == ledger


def test_a_torn_last_write_is_charged_and_the_run_finishes(stopped):
    for name, tail in ("ledger.jsonl", b'{"charged": 7, "str'), ("releases.log", b"\x07" * 30):
        with (stopped.files("server") / name).open("ab") as file:
            file.write(tail)
    result = stopped.run(resume=True)
    assert all(party["steps_skipped"] > 0 for party in result["parties"].values())
    assert result["privacy"]["epsilon"] == pytest.approx(8, rel=0.02)


@pytest.mark.parametrize("party", ["server", "bank"])
def test_a_run_is_not_overwritten_without_resume(stopped, party):
    with pytest.raises(InputError, match="already holds a run"):
        finish(start(stopped, party, resume=False))


@pytest.mark.parametrize("party", ["server", "bank"])
@pytest.mark.parametrize(("key", "value"), [("privacy.epsilon", 9.0), ("train.epochs", 3)])
def test_another_plan_is_refused(stopped, party, key, value):
    with pytest.raises(InputError, match=f"under another plan: {key} was"):
        finish(start(stopped, party, {key: value}))


@pytest.mark.parametrize("party", ["server", "bank"])
@pytest.mark.parametrize("change", ["one cell", "one row fewer"])
def test_other_data_is_refused(stopped, party, change):
    path = stopped.path.parent / ("labels.csv" if party == "server" else "bank.csv")
    table = pd.read_csv(path)
    if change == "one row fewer":
        table = table.drop(5)
    else:
        table.iloc[5, 1] = {"yes": "no", "no": "yes"}.get(table.iloc[5, 1], 0.5)
    table.to_csv(path, index=False)
    with pytest.raises(InputError, match="is not what this run began with"):
        finish(start(stopped, party))


DAMAGE = {
    "emptied": lambda content: b"",
    "altered": lambda content: content.replace(b'"charged": 3', b'"charged": 2', 1),
    "cut to its first line": lambda content: content.splitlines(keepends=True)[0],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_is_refused_and_left_as_it_is(stopped, damage):
    ledger = stopped.files("server") / "ledger.jsonl"
    damaged = DAMAGE[damage](ledger.read_bytes())
    ledger.write_bytes(damaged)
    with pytest.raises(InputError, match=r"ledger .* damaged"):
        finish(start(stopped, "server"))
    assert ledger.read_bytes() == damaged


@pytest.mark.parametrize("lost", ["ledger*", "run.json", "*"])
def test_a_missing_ledger_is_never_taken_for_an_unspent_one(stopped, lost):
    for path in stopped.files("server").glob(lost):
        path.unlink()
    with pytest.raises(InputError, match="ledger"):
        finish(start(stopped, "server"))
    with pytest.raises(InputError, match="already holds a run"):
        finish(start(stopped, "server", resume=False))


def test_a_second_server_and_a_client_without_its_folder_are_refused(stopped, logs):
    server = start(stopped, "server")
    until(lambda: "listening on" in logs.text)
    with pytest.raises(InputError, match="another process is using"):
        finish(Threads(stopped.path, stopped.folder).serve(resume=True))
    with pytest.raises(InputError, match=r"already begun this run\. Start it with --resume"):
        finish(stopped.command("bank", "--out", stopped.folder / "empty"))
    assert finish(server, *(start(stopped, name) for name in CLIENTS))["test"]


def test_clients_of_a_run_do_not_join_a_server_that_starts_anew(stopped):
    shutil.rmtree(stopped.out("server"))
    server = start(stopped, "server", resume=False)
    assert "belongs to another run" in str(start(stopped, "bank").exception(DEADLINE))
    finish(server, *(stopped.command(n, "--out", stopped.folder / "anew") for n in CLIENTS))
