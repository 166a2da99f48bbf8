import csv
import json
import shutil

import numpy as np
import pytest
from federations import REPOSITORY
from typer.testing import CliRunner

from dpzv import storage
from dpzv.cli import app, sweeping
from dpzv.errors import InputError, RunError
from dpzv.runs.sweep_results import Sweep
from dpzv.sweeps import run_sweep, running
from dpzv.vertical.open.server import OpenServer
from dpzv.vertical.sealed.server import SealedServer

STORED = storage.read_json(REPOSITORY / "tests/release/9ee87c9/stored/finished/result.json")
FIXED = '[set]\nnetwork.transport = "memory"\n'


@pytest.fixture
def spec(federation):
    def write(grid="", top=""):
        path = federation.with_name("spec.toml")
        path.write_text(f'config = "run.toml"\n{top}\n{FIXED}[grid]\n{grid}')
        return path

    return write


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(running, "_illustrate", lambda *_: None)


@pytest.fixture
def scripted(monkeypatch, no_pictures):
    """Replace training by `outcome(config)`, which gives the keys of a result that matter."""

    def install(outcome):
        def simulate(config, folder, *_):
            scores = {part: {} for part in ("validation", "validation_refit", "test", "test_refit")}
            privacy = {"privacy": guarantee(config.privacy.epsilon)}
            result = STORED | scores | privacy | outcome(config)
            folder.mkdir(parents=True)
            storage.write_json(folder / "result.json", result)

        monkeypatch.setattr("dpzv.vertical.simulation.simulate", simulate)

    return install


def guarantee(epsilon):
    return STORED["privacy"] | {"epsilon": epsilon, "epsilon_claimed": None}


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def winning(sweep, key):
    cells = {cell.name: cell for cell in sweep.cells}
    return [cells[winner.cell].settings[key] for winner in sweep.winners]


@pytest.mark.slow
def test_the_command_writes_everything_and_then_fails_for_a_bad_cell(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "show_logs", lambda: None)
    path, out = spec('privacy.epsilon = ["=1+1", 8, inf]', "seeds = [0, 1]"), tmp_path / "out"
    done = CliRunner().invoke(app, ["sweep", str(path), "--out", str(out)])
    assert isinstance(done.exception, RunError)
    assert "2 of 6 runs failed" in str(done.exception)
    assert "Tuning spends privacy" in done.stdout

    bad, private, plain = read_csv(out / "summary.csv")
    runs = read_csv(out / "runs.csv")
    results = [json.loads((out / run["folder"] / "result.json").read_text()) for run in runs[2:4]]
    scores = [result["test_refit"]["auc"] for result in results]
    expected = [np.mean(scores), np.std(scores, ddof=1), min(scores), max(scores), 2]
    names = ("mean", "std", "min", "max", "count")
    assert [float(private[f"test_refit_auc_{name}"]) for name in names] == pytest.approx(expected)
    sent = sum(results[0]["parties"][name]["bytes_sent"] for name in ("bank", "telecom"))
    assert int(runs[2]["bytes_up"]) == sent
    assert (bad["privacy.epsilon"], bad["failed"]) == ("'=1+1", "2")
    assert (plain["protects"], plain["epsilon_mean"]) == ("nothing", "")

    spent = Sweep.read(out / "sweep.json").spent
    assert spent.epsilon is None
    assert spent.epsilon_of_private_runs == pytest.approx(16, rel=0.01)
    assert (out / "epsilon.png").read_bytes().startswith(b"\x89PNG")
    page = (out / "report.html").read_text()
    assert all(text in page for text in ("AUC against ε", "NOT private", "Failed cells", "=1+1"))


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_a_sweep_resumes_grows_and_keeps_its_base(spec, tmp_path, monkeypatch):
    out = tmp_path / "out"

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OpenServer, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_sweep(spec("privacy.epsilon = [4, 8]"), out)
    stopped = Sweep.read(out / "sweep.json")
    assert stopped.counts.as_dict() == {"finished": 0, "failed": 0, "pending": 2}
    assert stopped.spent.epsilon == pytest.approx(4, rel=0.01)
    folder = out / stopped.runs[0].folder
    ledger = (folder / "server" / "ledger.jsonl").read_bytes()

    assert run_sweep(spec("privacy.epsilon = [4]"), out).counts.finished == 1
    assert (folder / "server" / "ledger.jsonl").read_bytes().startswith(ledger)
    result = (folder / "result.json").read_bytes()

    started = []
    run_sweep(spec("privacy.epsilon = [8, 4]"), out, announce=started.append)
    assert len(started) == 1
    assert (folder / "result.json").read_bytes() == result
    shrunk = run_sweep(spec("privacy.epsilon = [8]"), out, {"network.timeout": 5})
    assert (shrunk.spent.epsilon, shrunk.spent.delta) == pytest.approx((12, 2e-5), 0.01)

    with pytest.raises(InputError, match=r"has changed: head\.steps was 40, and is now 41"):
        run_sweep(spec(), out, {"head.steps": 41})
    (out / "sweep.json").unlink()
    with pytest.raises(InputError, match="cannot be checked"):
        run_sweep(spec(), out)


@pytest.mark.usefixtures("no_pictures")
def test_runs_count_against_a_lifetime_budget(spec, tmp_path):
    budget = {"ledger": tmp_path.joinpath("budget").as_posix(), "lifetime_epsilon": 9}
    settings = {"privacy": budget | {"lifetime_delta": 1e-3}}
    first, second = run_sweep(spec(top="seeds = [0, 1]"), tmp_path / "out", settings).runs
    assert (first.status, second.status) == ("finished", "failed")
    assert "lifetime" in second.error


def test_any_exception_is_recorded_and_retried(spec, tmp_path, scripted):
    scripted(lambda config: {"train_seconds": 1 / config.seed})
    sweep = run_sweep(spec(top="seeds = [0, 1]"), tmp_path / "out")
    assert [run.error for run in sweep.runs] == ["ZeroDivisionError: division by zero", None]
    assert sweep.cells[0].figures["seconds"].std is None
    scripted(lambda _: {})
    assert run_sweep(spec(top="seeds = [0, 1]"), tmp_path / "out").counts.finished == 2


def test_a_damaged_result_fails_its_run_and_is_named(spec, tmp_path, scripted):
    scripted(lambda _: {"rows": "many"})
    for _ in range(2):
        sweep = run_sweep(spec(), tmp_path / "out")
        assert "result.json is damaged" in sweep.runs[0].error
        assert (sweep.spent.runs, sweep.spent.epsilon) == (1, None)


@pytest.mark.parametrize(
    ("choice", "steps"),
    [
        ("", [30, 30]),
        ("winners.per = []", [30]),
        ('winners.head = "refit"', [20, 20]),
        ('winners.metric = "log_loss"', [10, 10]),
    ],
)
def test_winners_come_from_validation_rows(spec, tmp_path, scripted, choice, steps):
    scripted(
        lambda config: {
            "validation": dict.fromkeys(("auc", "log_loss"), config.head.steps / 100),
            "validation_refit": {"auc": float(config.head.steps == 20)},
            "test": {"auc": 1 / config.head.steps},
        }
    )
    path = spec("privacy.epsilon = [1, 2]\nhead.steps = [10, 30, 20]", choice)
    assert winning(run_sweep(path, tmp_path / "out"), "head.steps") == steps


def test_a_cell_whose_epsilon_does_not_hold_cannot_win(spec, tmp_path, scripted):
    paper = {"validation": {"auc": 0.9}, "privacy": guarantee(60)}
    scripted(lambda c: paper if c.privacy.accounting == "paper" else {"validation": {"auc": 0.6}})
    sweep = run_sweep(spec('privacy.accounting = ["paper", "strict"]'), tmp_path / "out")
    assert winning(sweep, "privacy.accounting") == ["strict"]


def test_no_validation_rows_give_no_winner(spec, tmp_path, scripted):
    scripted(lambda _: {"test": {"auc": 0.9}})
    (winner,) = run_sweep(spec("head.steps = [10, 20]"), tmp_path / "out").winners
    assert winner.cell is None
    assert "no validation rows" in winner.reason


def test_two_sweeps_cannot_share_a_directory(spec, tmp_path, scripted):
    scripted(lambda _: run_sweep(spec(), tmp_path / "out"))
    assert "another sweep is using" in run_sweep(spec(), tmp_path / "out").runs[0].error


def test_a_misspelt_key_or_a_runs_directory_is_refused_before_any_write(spec, tmp_path):
    with pytest.raises(InputError, match="Did you mean"):
        run_sweep(spec("head.step = [1]"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "result.json").write_text("{}")
    with pytest.raises(InputError, match="holds a single run"):
        run_sweep(spec(), tmp_path)


@pytest.mark.slow
def test_sealed_and_open_cells_stand_side_by_side(spec, tmp_path, monkeypatch):
    out, path = tmp_path / "out", spec('method = ["sealed", "frozen"]\nsealed.bits = [3]')
    settings = {"sealed.labels": "randomised", "privacy.epsilon": 2}

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SealedServer, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_sweep(path, out, settings)
    assert Sweep.read(out / "sweep.json").spent.epsilon == 2

    sweep = run_sweep(path, out, settings)
    sealed, frozen = read_csv(out / "runs.csv")
    assert sweep.spent.epsilon == pytest.approx(4, rel=0.01)
    assert (sealed["disclosed_bits_per_row"], sealed["holds_against"]) == ("3", "any client")
    assert (sealed["staleness"], frozen["disclosed_bits_per_row"]) == ("", "")
    assert float(sealed["test_refit_auc"]) > 0.85
    assert "bits a row" in (out / "report.html").read_text()


@pytest.mark.usefixtures("no_pictures")
def test_a_stored_run_of_a_former_default_is_not_trained_again(tmp_path, scripted):
    stored = REPOSITORY / "tests/release/9ee87c9/stored"
    shutil.copytree(stored / "sweep", tmp_path / "out")
    for path in [*stored.glob("*.toml"), *stored.glob("*.csv")]:
        shutil.copy(path, tmp_path)
    path, started = tmp_path / "sweep.toml", []
    path.write_text(path.read_text().replace(" }", ', train.direction_shape = ["unit", "dense"] }'))
    scripted(lambda _: {})
    sweep = run_sweep(path, tmp_path / "out", announce=started.append)
    assert ["dense" in line for line in started] == [True, True]
    assert (sweep.counts.finished, sweep.spent.runs) == (4, 4)
