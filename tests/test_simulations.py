"""Quick forms of the scripts in simulations/."""

import subprocess

import pytest

from simulations import crashes, many_clients, matching, network
from simulations.federation import Processes, local_scores, score, write_tables

pytestmark = pytest.mark.slow

CLIENTS = ["bank", "telecom"]
ROWS, STEPS = 2000, 40
# Frozen encoders score about 0.2 less than trained ones.
NEAR = 0.08


@pytest.fixture
def psi():
    pytest.importorskip("private_set_intersection", reason='needs the "psi" extra')


@pytest.mark.usefixtures("psi")
def test_a_run_across_hosts_survives_a_partition_loss_and_delay(tmp_path):
    if reason := network.unavailable():
        pytest.skip(reason)

    def namespaces():
        return subprocess.run(["ip", "netns"], capture_output=True, text=True, timeout=60).stdout

    config = write_tables(tmp_path / "files", CLIENTS, ROWS, STEPS, delay=0.1)
    run = network.run_across(config, tmp_path, STEPS, loss=3, partition=2, delay=50)
    assert run["round_trip"] > 0.09
    assert run["dropped"] > 0
    assert run["cut_at"] < STEPS
    assert run["skipped"] == 0
    assert score(run["result"]) == pytest.approx(local_scores(config, tmp_path, 1)[0], abs=NEAR)
    assert run["tag"] not in namespaces()


@pytest.mark.usefixtures("psi")
def test_a_run_survives_kill_9_of_the_server_and_a_client(tmp_path):
    config = write_tables(tmp_path / "files", CLIENTS, ROWS, STEPS, delay=0.2)
    with Processes(config, tmp_path) as parties:
        made, result = crashes.run_with_kills(parties, STEPS, kills=2, seed=0, last=0.4)
    found = crashes.audit(parties, result)
    assert made == {"server": 1, "bank": 1}
    assert found["computed_twice"] == found["unlike_log"] == found["encoders_unlike_log"] == 0
    assert found["skipped"] <= 1
    assert found["replies"] == 2 * STEPS - found["skipped"]
    assert found["epsilon_seen"] <= result["privacy"]["epsilon"] + 1e-9
    assert score(result) == pytest.approx(local_scores(config, tmp_path, 1)[0], abs=NEAR)


def test_one_server_trains_32_clients(tmp_path):
    result = many_clients.run_many(tmp_path, clients=32, rows=200, steps=8, threads=True)
    assert result["parties"].pop("server")["peak_memory_bytes"] > 0
    assert [party["steps"] for party in result["parties"].values()] == [8] * 32


@pytest.mark.usefixtures("psi")
def test_private_matching_sends_three_curve_points_for_each_id():
    _, size = matching.time_matching(200, private=True)
    assert size == pytest.approx(200 * 3 * 35, rel=0.01)  # 33 bytes each, and 2 of protobuf's
