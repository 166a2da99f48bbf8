"""No command loses a file, spends budget in vain, or scores from files that are not the run's."""

import json
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from federations import COMMAND, write_federation

from dpzv import simulate

QUICK = {"network.transport": "memory", "head.steps": 10}
LIFETIME = {"privacy.lifetime_epsilon": 99.0, "privacy.lifetime_delta": 1e-3}
PREDICT = "predict run --data bank=files/bank.csv telecom=files/telecom.csv --out"
RESUME = "simulate --out run --resume"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config = write_federation(folder / "files", rows=200)
    for out, seed in ("run", 0), ("other", 1):
        ledger = {"privacy.ledger": str(folder / "life.csv"), "seed": seed}
        simulate(config, folder / out, settings=QUICK | LIFETIME | ledger)
    return folder


@pytest.fixture
def here(trained, tmp_path, dpzv):
    """A copy of two finished runs and their files, as the working directory."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("*/config.resolved.toml"):
        config.write_text(config.read_text().replace(str(trained), str(tmp_path)))
    return tmp_path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in files}


def flip(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.slow
def test_scores_replace_no_input_ledger_or_file_of_a_run(dpzv, here):
    (here / "link.csv").symlink_to("files/labels.csv")
    (here / "hard.csv").hardlink_to("life.csv")
    (here / "table.csv").write_text("id,prediction,income\n1,2,3\n")
    (here / "other/bank/done.json").unlink()
    before = contents(here)
    for out in (
        *("files/bank.csv", "files/labels.csv", "files/run.toml", "link.csv", "table.csv"),
        *("life.csv", "life.csv.lock", "hard.csv", "files", "run/result.json", "run/bank/lock"),
        *("run/server/ledger.jsonl", "other/bank/run.json", "other/bank/done.json"),
    ):
        assert f"--out {out} " in dpzv(f"{PREDICT} {out}", code=2)
    assert contents(here) == before


def test_scores_replace_earlier_scores_and_only_our_own_list_of_missing_rows(dpzv, here):
    lines = Path("files/bank.csv").read_text().splitlines(keepends=True)
    Path("few.csv").write_text("".join(lines[:-3]))
    Path("s.missing.csv").write_text("invoice,note\n1,mine\n")
    dpzv(PREDICT.replace("files/bank.csv", "few.csv") + " s.csv")
    assert len(Path("s.missing.2.csv").read_text().splitlines()) == 1 + 3
    dpzv(f"{PREDICT} s.csv")
    assert len(Path("s.csv").read_text().splitlines()) == 1 + 200
    assert [path.name for path in here.glob("s.missing*")] == ["s.missing.csv"]
    assert Path("s.missing.csv").read_text() == "invoice,note\n1,mine\n"


@pytest.mark.parametrize("command", ["sweep spec.toml", "audit files/run.toml", "bench memory"])
def test_an_experiment_replaces_no_file_that_was_there(dpzv, here, command):
    Path("spec.toml").write_text('config = "files/run.toml"\n[grid]\nseed = [1]\n')
    Path("files/report.html").write_text("mine")
    before = contents(here)
    for out in "files", "run":
        assert "Choose another --out" in dpzv(f"{command} --out {out}", code=2)
    assert contents(here) == before


def test_a_lifetime_ledger_cannot_lie_where_the_run_writes(dpzv, here):
    settings = QUICK | LIFETIME | {"privacy.ledger": "new/server/ledger.jsonl"}
    options = " ".join(f"--set {key}={value}" for key, value in settings.items())
    assert "outside the run" in dpzv(f"simulate files/run.toml --out new {options}", code=2)


@pytest.mark.parametrize(
    "name",
    ["bank", "bank/encoder.safetensors", "server/refit.safetensors", "server/run.json"],
)
def test_files_of_another_run_give_no_scores(dpzv, here, name):
    if name == "bank":
        shutil.rmtree("run/bank")
    (shutil.copytree if name == "bank" else shutil.copy)(f"other/{name}", f"run/{name}")
    assert "another run" in dpzv(f"{PREDICT} s.csv", code=2)
    assert "another" in dpzv(RESUME, code=2)


def test_swapped_folders_give_no_scores(dpzv, here):
    for source, target in ("bank", "spare"), ("telecom", "bank"), ("spare", "telecom"):
        Path("run", source).rename(Path("run", target))
    assert "another party" in dpzv(f"{PREDICT} s.csv", code=2)


@pytest.mark.parametrize("name", ["bank/encoder", "server/refit", "server/head"])
def test_a_flipped_bit_in_weights_gives_no_scores(dpzv, here, name):
    flip(f"run/{name}.safetensors", -3)
    head = " --head private" * (name == "server/head")
    for command in f"{PREDICT} s.csv{head}", RESUME:
        assert f"{name}.safetensors is damaged" in dpzv(command, code=2)


def test_a_changed_digit_in_the_preprocessing_gives_no_scores(dpzv, here):
    path = Path("run/bank/run.json")
    flip(path, path.read_bytes().index(b'"spread": ') + 14)
    assert "run.json is damaged" in dpzv(f"{PREDICT} s.csv", code=2)


def test_resuming_a_finished_run_changes_nothing(dpzv, here):
    before = contents(here)
    dpzv(RESUME)
    assert contents(here) == before
    Path("run/result.json").unlink()
    assert "result.json was missing" in dpzv(RESUME)
    assert contents(here) == before


@pytest.mark.parametrize("file", ["labels.csv", "bank.csv"])
def test_a_finished_run_says_that_its_data_differs(dpzv, here, file):
    path = Path("files", file)
    path.write_text(path.read_text().replace("yes", "no", 1).replace("c00001,", "c00001,1"))
    if file == "bank.csv":
        path.write_text(path.read_text().replace("c00001,1-", "c00001,1"))
    assert "not what this run began with" in dpzv(RESUME, code=2)


def test_a_finished_run_says_that_its_files_differ_and_rebuilds_its_heads(dpzv, here):
    before, result = contents(here), Path("run/result.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"train_seconds": 0}))
    assert "result.json is damaged" in dpzv(RESUME, code=2)
    Path("run/server/head.safetensors").unlink()
    assert "head.safetensors is missing" in dpzv(RESUME, code=2)
    result.unlink()
    dpzv(RESUME)
    after = contents(here)
    assert all(after[here / name] == before[here / name] for name in _KEPT)
    dpzv(f"{PREDICT} s.csv --head private")


_KEPT = "life.csv", "run/server/ledger.jsonl", "run/server/releases.log"


@pytest.mark.slow
def test_resuming_a_run_on_digits_trains_no_control(dpzv, tmp_path):
    Path("d.toml").write_text('data = { dataset = "digits", clients = 2, rows = 200 }')
    simulate("d.toml", "run", settings=QUICK | {"train.steps": 4})
    assert "frozen control" not in dpzv(RESUME)
    assert not Path("run/frozen.control").exists()


@pytest.mark.slow
def test_what_derives_from_rows_is_for_its_owner_alone(dpzv, here):
    dpzv(f"{PREDICT} run/scores.csv")
    dpzv("report run")
    shared = {p.name for p in Path("run").rglob("*") if stat.S_IMODE(p.stat().st_mode) & 0o077}
    assert shared <= {"config.resolved.toml"}


@pytest.mark.slow
def test_a_round_of_prediction_is_spent_only_on_scores(dpzv, tmp_path):
    config = write_federation(tmp_path / "files", rows=200)
    ranges = {
        f"clients.{c}.columns.x{n}.range": [-5, 5] for c in ("bank", "telecom") for n in range(4)
    }
    result = simulate(config, "run", settings=QUICK | ranges | {"upload.epsilon": 8.0})
    peaks = {name: party["peak_memory_bytes"] for name, party in result["parties"].items()}
    assert peaks["bank"] is peaks["telecom"] is None
    assert "is a folder" in dpzv(f"{PREDICT} files", code=2)
    assert "cannot write" in dpzv(f"{PREDICT} files/bank.csv/s.csv", code=2)
    Path("narrow.csv").write_text("id,x0\nc00001,1\n")
    assert "x1" in dpzv(PREDICT.replace("files/telecom.csv", "narrow.csv") + " s.csv", code=2)
    dpzv(f"{PREDICT} s.csv")
    assert "they are spent" in dpzv(f"{PREDICT} s.csv", code=2)


@pytest.mark.slow
def test_a_full_disk_gets_one_line_and_the_run_resumes(tmp_path):
    config = write_federation(tmp_path / "files", rows=200)
    options = "--set", "network.transport=memory", "--set", "train.epochs=20"
    command = [*COMMAND, "simulate", config, "--out", tmp_path / "run", *options]

    def failure(*more, **keys):
        done = subprocess.run(
            [*command, *more], stderr=subprocess.PIPE, text=True, timeout=200, **keys
        )
        assert done.returncode == 1
        assert "Traceback" not in done.stderr
        return done.stderr.splitlines()[-1]

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))

    assert failure(preexec_fn=small_disk).startswith("error: cannot write")
    with open("/dev/full", "w") as full:
        assert failure("--resume", stdout=full).startswith("error: cannot write to standard output")
    assert json.loads((tmp_path / "run/result.json").read_text())["test"]["auc"] > 0.7
