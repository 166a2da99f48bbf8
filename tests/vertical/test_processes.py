"""Signals and a full disk, for which a party must be a process of its own."""

import resource
import subprocess

import psutil
import pytest
from federations import COMMAND
from threads import DEADLINE, Threads, die_after, finish, until

from dpzv import storage
from dpzv.config import load_config
from dpzv.runs.process import Interrupted
from dpzv.transport.channel import Address
from dpzv.transport.tls import Identity
from dpzv.vertical.deployment import Endpoint
from dpzv.vertical.simulation import simulate
from simulations.crashes import audit, read_releases
from simulations.federation import Processes, write_tables

pytestmark = pytest.mark.slow

CLIENTS = "bank", "telecom"
STEPS = 40


@pytest.fixture
def config(tmp_path):
    return write_tables(tmp_path / "files", CLIENTS, 400, STEPS)


@pytest.fixture
def processes(config, tmp_path):
    pytest.importorskip("private_set_intersection", reason='needs the "psi" extra')
    with Processes(config, tmp_path) as parties:
        yield parties


def in_thread(processes, party, resume=False):
    """The party that `processes.start` would start, without the cost of a process."""
    threads = Threads(processes.config, processes.folder, {"data.matching": "psi"})
    identity = Identity.load(
        processes.folder / "certs" / party, None if party == "server" else party
    )
    threads.endpoint = Endpoint(Address.parse(processes.address), identity)
    if party == "server":
        return threads.serve(resume=resume)
    return threads.join(party, resume=resume)


def stall(processes, monkeypatch):
    """The telecom leaves after two steps, so the bank waits for it after five."""
    die_after(monkeypatch, "telecom", 2)
    assert isinstance(in_thread(processes, "telecom").exception(DEADLINE), Interrupted)
    processes.until(lambda: len(processes.applied("bank")) == 5)


def test_sigterm_leaves_checkpoints_from_which_no_step_is_lost_or_repeated(processes, monkeypatch):
    processes.start("server", "--set", "train.max_staleness=2")
    processes.start("bank")
    stall(processes, monkeypatch)
    for party in "bank", "server":
        processes.running[party].terminate()
        assert processes.running[party].wait(DEADLINE) == 1
        assert "interrupted by SIGTERM" in processes.log(party)
        assert "Traceback" not in processes.log(party)
    bank, server = (
        storage.read_tensors(processes.files(party) / "checkpoint.safetensors")[1]
        for party in ("bank", "server")
    )
    assert bank["step"] == sum(server["seats"]["bank"]["staleness"].values()) == 5

    result = finish(*(in_thread(processes, party, resume=True) for party in processes.parties))
    for name in CLIENTS:
        assert [step for step, _ in processes.applied(name)] == list(range(STEPS))
        assert result["parties"][name]["steps_skipped"] == 0


def test_a_full_disk_stops_the_server_and_no_reply_leaves_uncharged(processes, monkeypatch):
    processes.start("server", "--set", "train.max_staleness=2", stderr=subprocess.PIPE)
    server, bank = processes.running["server"], in_thread(processes, "bank")
    stall(processes, monkeypatch)
    # The ledger's next line will be torn, and no larger file can grow at all.
    room = (processes.files("server") / "ledger.jsonl").stat().st_size + 20
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (room, room))
    telecom = in_thread(processes, "telecom", resume=True)
    said = server.communicate(timeout=DEADLINE)[1].decode()
    assert server.returncode == 1
    assert "error: cannot write" in said
    assert "Traceback" not in said
    assert [len(processes.applied(name)) for name in CLIENTS] == [5, 2]

    result = finish(in_thread(processes, "server", resume=True), bank, telecom)
    found = audit(processes, result, rebuild=False)
    assert (found["computed_twice"], found["unlike_log"]) == (0, 0)
    assert found["skipped"] <= len(CLIENTS)
    assert found["epsilon_seen"] <= result["privacy"]["epsilon"] + 1e-9


def test_simulate_resumes_after_every_process_is_killed(config, tmp_path):
    out, applied = tmp_path / "run", tmp_path / "run/bank/applied.log"
    words = ["simulate", config, "--out", out, "--set", "clients.bank.delay=0.5"]
    launcher = psutil.Popen([*COMMAND, *map(str, words)], stderr=subprocess.DEVNULL)
    try:
        until(lambda: applied.exists() and applied.read_text().count("\n") > 3)
    finally:
        family = [launcher, *launcher.children()]
        for process in family:
            process.suspend()  # so that none can react to another's death
        for process in family:
            process.kill()
        launcher.wait(DEADLINE)
    before = (out / "server/releases.log").read_bytes()

    result = simulate(load_config(config), out, resume=True).as_dict()
    assert all(result["parties"][name]["steps"] >= STEPS - 1 for name in CLIENTS)
    assert (out / "server/releases.log").read_bytes().startswith(before)
    records = [record[:2] for record in read_releases(out / "server", [*CLIENTS, "@head"])]
    assert len(records) == len(set(records))
