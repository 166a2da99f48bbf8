import math

import numpy as np
import pytest
import tiny
from federations import REPOSITORY
from typer.testing import CliRunner

from dpzv import storage
from dpzv.cli import app, sweeping
from dpzv.errors import RunError
from dpzv.report.writing import write_report
from dpzv.runs.audit_results import Audit
from dpzv.runs.sweep_results import Sweep
from dpzv.sweeps import run_sweep, running

STORED = storage.read_json(REPOSITORY / "tests/release/9ee87c9/stored/finetuned/result.json")
GRID = """
seeds = [0, 1]
[[grid]]
train = [{ batch_size = 8, learning_rate = 0.1 }, { batch_size = 32, learning_rate = 0.1 }]
"train.steps" = [10, 40]
[[grid]]
method = ["sgd"]
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_illustrate", lambda *_: None)
    monkeypatch.setattr(sweeping, "show_logs", lambda: None)
    lines = [f"the {thing} is {word}" for thing in ("film", "plot") for word in tiny.GOOD]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    (tmp_path / "base.toml").write_text(
        'method = "dp-sgd"\nmodel.name = "causal"\n'
        'data = { train = "train.txt", validation = "train.txt" }\n'
        "train = { steps = 10, batch_size = 32, learning_rate = 0.1 }"
    )

    def write(text=""):
        (tmp_path / "spec.toml").write_text(f'config = "base.toml"\ncommand = "audit"\n{text}')
        return tmp_path / "spec.toml"

    return write


@pytest.fixture
def scripted(monkeypatch):
    """Replace the audit by `outcome(config)`: its figures, and `loss` on the validation rows."""

    def install(outcome):
        def audit(config, options, folder, *_):
            figures = {"epsilon_lower_bound": 0} | outcome(config)
            epsilon, train = config.privacy.epsilon if config.noisy else None, config.train
            plan = {"batch_size": train.batch_size, "steps": train.steps, "constant": True}
            result = STORED | {
                "privacy": STORED["privacy"] | {"epsilon": epsilon, "epsilon_claimed": None},
                "plan": STORED["plan"] | plan | {"rate": train.learning_rate},
                "task": STORED["task"] | {"classes": []},
                "validation": {"log_loss": figures.pop("loss", 2)},
                "validation_untrained": {"log_loss": 3},
            }
            folder.mkdir(parents=True)
            storage.write_json(folder / "result.json", result | {"test": {}, "test_untrained": {}})
            bound = figures["epsilon_lower_bound"]
            found = Audit(
                kind="finetune",
                epsilon_claimed=epsilon,
                epsilon_lower_bound=bound,
                delta=1e-5,
                confidence=0.95,
                verdict="exceeded" if epsilon and bound > epsilon else "not exceeded",
                statement=[],
                caveat="",
                bounds={},
                summary=[],
                complete=figures.pop("complete", True),
                figures=figures,
            )
            storage.write_json(folder / "audit.json", found.as_dict())

        monkeypatch.setattr("dpzv.audits.language.audit_finetune", audit)

    return install


def recommended(sweep):
    (group,) = sweep.variance
    (cell,) = (cell for cell in sweep.cells if cell.name == group.recommendation.cell)
    return cell.settings["train.batch_size"], cell.settings["train.steps"]


def planted_law(config):
    """Losses are 2.5, 2.05, 2.4 and 2 at (8, 10), (8, 40), (32, 10) and (32, 40)."""
    size, steps = config.train.batch_size, config.train.steps
    ratio = 0.05 * math.log(size) + 0.1 * math.log(steps) + 0.01 * config.seed
    return {
        "vmr_mean": ratio if config.noisy else 1,
        "air_mean": 0,
        "epsilon_lower_bound": ratio / 2,
        "loss": {(8, 10): 2.5, (8, 40): 2.05, (32, 10): 2.4, (32, 40): 2}[size, steps],
    }


def test_the_analysis_recovers_a_planted_law_from_the_private_runs(spec, scripted, tmp_path):
    scripted(planted_law)
    sweep = run_sweep(spec(GRID), tmp_path / "out")
    (group,) = sweep.variance
    ratio, private = group.measures["vmr_mean"], sweep.runs[:8]
    values = np.reshape([run.figures["vmr_mean"] for run in private], (4, 2))
    assert (group.runs, ratio.spread.max) == (8, values.max())
    assert ratio.std_between_cells == pytest.approx(values.mean(1).std(ddof=1))
    assert ratio.std_between_seeds == pytest.approx(values.var(1, ddof=1).mean() ** 0.5)
    slopes = {name: c.estimate for name, c in ratio.regression.coefficients.items()}
    assert slopes == pytest.approx({"batch_size": 0.05, "steps": 0.1})
    assert ratio.correlation.spearman == pytest.approx(1)
    assert group.measures["air_mean"].regression is None
    assert [control.memorises for control in group.controls] == [["vmr_mean"]]
    page = write_report(tmp_path / "out").read_text()
    for text in ("+0.05 ± ", "all score zero on AIR", "control holds", "does not prove privacy"):
        assert text in page


@pytest.mark.parametrize(("tolerance", "cell"), [(0, (32, 40)), (0.1, (8, 40)), (0.5, (8, 10))])
def test_the_least_memorising_cell_within_the_tolerance_is_recommended(
    spec, scripted, tmp_path, tolerance, cell
):
    scripted(planted_law)
    path = spec(f"winners.tolerance = {tolerance}{GRID}")
    assert recommended(run_sweep(path, tmp_path / "out")) == cell


def test_zeros_are_said_in_words_and_the_lift_breaks_the_tie(spec, scripted, tmp_path):
    scripted(lambda c: {"vmr_mean": 0, "lift_mean": c.train.batch_size / c.train.steps})
    done = CliRunner().invoke(app, ["sweep", str(spec(GRID)), "--out", str(tmp_path / "out")])
    assert done.exit_code == 0
    for text in ("The private runs all score zero", "control FAILED", "bound is 0 in every run"):
        assert text in done.stdout
    assert "VMR" not in done.stdout.partition("Recommended")[2]
    assert recommended(Sweep.read(tmp_path / "out" / "sweep.json")) == (8, 40)


def test_each_epsilon_and_each_audit_has_its_own_analysis(spec, scripted, tmp_path):
    scripted(planted_law)
    path = spec("[grid]\nprivacy.epsilon = [1, 4]\naudit.repeats = [1, 8]\ntrain.steps = [10, 40]")
    groups = run_sweep(path, tmp_path / "out").variance
    assert [(group.epsilon, group.runs) for group in groups] == [(1, 2)] * 2 + [(4, 2)] * 2


def test_a_refuted_claim_fails_the_sweep_and_outlasts_a_retry(spec, scripted, tmp_path):
    out = tmp_path / "out"
    scripted(lambda _: {"epsilon_lower_bound": 2.5, "complete": False})
    assert run_sweep(spec(), out).counts.failed == 1
    scripted(lambda _: {})
    done = CliRunner().invoke(app, ["sweep", str(spec()), "--out", str(out)])
    assert isinstance(done.exception, RunError)
    sweep = Sweep.read(out / "sweep.json")
    assert (sweep.counts.finished, sweep.spent.epsilon) == (1, 2)
    for text in str(done.exception), write_report(out).read_text():
        assert "THE CLAIM OF ε = 1 IS REFUTED" in text


@pytest.mark.slow
def test_a_real_audit_of_fine_tuning_gives_its_figures(spec, tmp_path):
    tiny.save(tmp_path / "causal", "gpt2", layers=1)
    (tmp_path / "secrets.csv").write_text("prefix,secret\na cast was,not great plot")
    options = 'parts = ["model", "vmr"], canaries = 20, secrets_file = "secrets.csv", repeats = 20'
    path = spec(f'[set]\nmethod = "sgd"\ntrain.learning_rate = 0.02\naudit = {{ {options} }}')
    (run,) = run_sweep(path, tmp_path / "out", {"train.steps": 60}).runs
    audit = storage.read_json(tmp_path / "out" / run.folder / "audit.json")
    assert run.figures.items() >= audit["figures"].items()
    assert run.figures["vmr_mean"] > run.figures["vmr_mean_untrained"]
    assert run.figures["validation_log_loss"] < run.figures["validation_untrained_log_loss"]


def test_a_real_vertical_audit_gives_its_bound(federation, tmp_path):
    path = federation.with_name("spec.toml")
    path.write_text('config = "run.toml"\ncommand = "audit"\ngrid.audit.parts = ["replies"]')
    sweep = run_sweep(path, tmp_path / "out", {"privacy.epsilon": math.inf})
    (run,) = sweep.runs
    audit = storage.read_json(tmp_path / "out" / run.folder / "audit.json")
    assert run.figures["epsilon_lower_bound"] == audit["epsilon_lower_bound"] > 1
    assert (sweep.winners, sweep.variance, sweep.spent.epsilon) == ([], [], None)
    assert f"{audit['epsilon_lower_bound']:.3g}" in (tmp_path / "out" / "report.html").read_text()
