import json

import pandas as pd
import pytest
from federations import make_frames, write_federation
from threads import DEADLINE, Relay, Threads, background, finish

from dpzv.cli import app
from dpzv.errors import InputError
from dpzv.vertical.joint_prediction import predict_as_client
from dpzv.vertical.simulation import simulate
from dpzv.vertical.traffic_log import TRAFFIC_FILE, Tally, read_traffic

pytestmark = pytest.mark.slow

CLIENTS = "bank", "telecom"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run with every party's folder in one directory, which `dpzv predict` needs."""
    folder = tmp_path_factory.mktemp("finished")
    parties = Threads(write_federation(folder / "files"), folder)
    parties.out = lambda party: folder / "run"
    parties.run()
    return parties


@pytest.fixture
def new_rows(tmp_path):
    """Each file has an order of its own, and the bank lacks c00003."""
    server, clients = make_frames(rows=50, seed=1)
    clients["bank"] = clients["bank"].drop(3)
    files = {party: tmp_path / f"new-{party}.csv" for party in ("server", *CLIENTS)}
    for seed, (party, table) in enumerate({"server": server[["id"]], **clients}.items()):
        table.sample(frac=1, random_state=seed).to_csv(files[party], index=False)
    return files


@pytest.mark.parametrize(("head", "matching"), [("refit", "psi"), ("private", "plain")])
def test_joint_scores_equal_those_of_predict(finished, new_rows, tmp_path, head, matching):
    if matching == "psi":
        pytest.importorskip("private_set_intersection", reason='needs the "psi" extra')
    parties = Threads(finished.path, tmp_path, {"data.matching": matching})
    run, joint, local = finished.out("server"), tmp_path / "joint.csv", tmp_path / "local.csv"
    options = {party: ["--out", run, "--predict", file] for party, file in new_rows.items()}
    options["server"] += ["--scores", joint, "--head", head]
    finish(*(parties.command(party, *words) for party, words in options.items()))
    data = [f"--data={party}={file}" for party, file in new_rows.items()]
    app(["predict", str(run), *data, f"--out={local}", f"--head={head}"], standalone_mode=False)
    pd.testing.assert_frame_equal(pd.read_csv(joint), pd.read_csv(local), atol=1e-6)
    assert len(pd.read_csv(joint)) == 49
    assert pd.read_csv(tmp_path / "joint.missing.csv").values.tolist() == [["c00003", "bank"]]


def test_a_client_gets_the_common_ids_in_sorted_order_and_no_scores(finished, new_rows, tmp_path):
    parties, run = Threads(finished.path, tmp_path), finished.out("server")
    before = {path: path.read_bytes() for path in (run / "bank").iterdir()}
    earlier = read_traffic(run / "bank").sent.get("predict", Tally()).rows
    with Relay(parties.endpoint.address) as relay:
        bank = parties.config(), "bank", run, new_rows["bank"], relay.endpoint
        finish(
            parties.command("server", "--out", run, "--predict", new_rows["server"]),
            parties.command("telecom", "--out", run, "--predict", new_rows["telecom"]),
            background(predict_as_client, *bank),
        )
    keys = json.dumps([f"mc{row:05}" for row in range(50) if row != 3], separators=(",", ":"))
    assert keys.encode() in relay.down
    changed = [path for path in (run / "bank").iterdir() if path.read_bytes() != before.get(path)]
    assert changed == [run / "bank" / TRAFFIC_FILE]
    assert read_traffic(run / "bank").sent["predict"].rows == earlier + 49
    assert len(pd.read_csv(run / "server/scores.csv")) == 49


def test_a_client_of_another_run_is_refused(finished, new_rows, tmp_path):
    parties, run = Threads(finished.path, tmp_path), finished.out("server")
    simulate(parties.config({"network.transport": "memory"}), tmp_path / "other")

    def predict(party, out, *more):
        return parties.command(party, "--out", out, "--predict", new_rows[party], *more)

    server = predict("server", run, "--scores", tmp_path / "scores.csv")
    error = predict("bank", tmp_path / "other").exception(DEADLINE)
    assert "belongs to another run" in str(error)
    finish(server, *(predict(name, run) for name in CLIENTS))


def test_scores_never_overwrite_the_new_rows(finished, new_rows):
    file, run = new_rows["server"], finished.out("server")
    with pytest.raises(InputError, match="would overwrite it"):
        finish(finished.command("server", "--out", run, "--predict", file, "--scores", file))


def test_an_unfinished_run_cannot_predict(parties, new_rows):
    with pytest.raises(InputError, match="holds no finished run"):
        finish(parties.command("bank", "--out", parties.folder, "--predict", new_rows["bank"]))
