import csv
import json
import shutil
from pathlib import Path

import pytest
import tiny
import tomli_w
from pages import AWKWARD, Page

from dpzv import storage
from dpzv.errors import InputError
from dpzv.report import sweep_plots, sweep_tables
from dpzv.report.run import read_log
from dpzv.report.writing import write_report
from dpzv.runs.directory import SWEEP_PLOTS
from dpzv.runs.sweep_results import Sweep
from dpzv.sweeps import run_sweep

STORED = Path(__file__).parents[1] / "release" / "9ee87c9" / "stored"


@pytest.fixture
def sweep():
    """A released sweep of two runs: frozen encoders, then dpzv."""
    return storage.read_json(STORED / "sweep" / "sweep.json")


@pytest.fixture
def run(sweep, tmp_path):
    """A released run, with a frozen one as its control."""
    shutil.copytree(STORED / "finished", tmp_path / "run")
    shutil.copytree(STORED / "sweep" / sweep["runs"][0]["folder"], tmp_path / "run/frozen.control")
    return tmp_path / "run"


def test_a_runs_page_gives_its_figures_and_its_guarantee(run):
    result = storage.read_json(run / "result.json")
    control = storage.read_json(run / "frozen.control" / "result.json")
    result["notices"], result["task"]["classes"][1] = [AWKWARD], AWKWARD
    storage.write_json(run / "result.json", result)
    page = Page(write_report(run))
    guess = result["comparison"]["guess"]
    for text in (
        *(
            f"{each[head]['auc']:.4f}"
            for each in (result, control)
            for head in ("test", "test_refit")
        ),
        *result["privacy"]["statement"],
        f"{guess['low']:+.4f} to {guess['high']:+.4f}",
        "shared one process",
        AWKWARD,
    ):
        assert text in page.text
    assert "Validation AUC against bytes" in page.pictures
    assert (len(page.pictures), page.alarms) == (5, 0)


@pytest.mark.parametrize(
    ("privacy", "text"),
    [
        ({"epsilon": None, "not_private_because": "no noise"}, "NOT private: no noise"),
        ({"epsilon": 68.0, "epsilon_claimed": 1.0}, "ε = 1 is NOT the true ε: that is 68"),
    ],
)
def test_a_guarantee_that_does_not_hold_is_marked(run, tmp_path, privacy, text):
    result = storage.read_json(run / "result.json")
    empty = {name: {} for name in ("validation", "validation_refit", "test", "test_refit")}
    result |= empty | {"comparison": None, "calibration": None}
    storage.write_json(tmp_path / "result.json", result | {"privacy": result["privacy"] | privacy})
    page = Page(write_report(tmp_path, tmp_path / "new" / "page.html"))
    assert text in page.text
    assert "No rows were held out" in page.text
    assert page.alarms == 1


def test_a_log_with_torn_lines_and_resumes_counts_each_step_once(tmp_path):
    def step(client, number, loss):
        return json.dumps({"kind": "step", "client": client, "step": number, "loss": loss})

    start, late = (
        '{"kind": "start"}',
        {"kind": "evaluation", "step": 1, "bytes": 9, "validation": {}},
    )
    lines = [start, step("a", 0, 9), json.dumps(late | {"bytes": 5}), '{"kind": "st', start, "7"]
    lines += [step("a", 0, 1), step("b", 0, 3), step("a", 1, None), json.dumps(late)]
    (tmp_path / "log").write_bytes("\n".join(lines).encode() + b"\n\xff\x00{")
    (evaluation,), losses = read_log(tmp_path / "log")
    assert (evaluation.as_dict(), losses) == (late, [(1, 2)])


def regrid(sweep, labels, epsilons):
    """The same scores, as if from a grid over `server.label` and ε."""
    keys = ["server.label", "privacy.epsilon"]
    cells = [
        sweep["cells"][0]
        | {"name": f"{label}{e}", "stated": keys, "epsilon_asked": e}
        | {"settings": dict(zip(keys, (label, e), strict=True))}
        for label in labels
        for e in epsilons
    ]
    selection = {"per": keys[1:], "head": "private"}
    return sweep | {"keys": keys, "cells": cells, "runs": [], "winners": [], "selection": selection}


@pytest.mark.slow
def test_a_sweeps_page_and_plots_take_any_text(sweep, tmp_path):
    sweep = regrid(sweep, ["$\\nope{$", AWKWARD], [8, "inf"])
    storage.write_json(tmp_path / "sweep.json", sweep)
    page = Page(write_report(tmp_path))
    assert AWKWARD in page.text
    assert all(line in page.text for line in sweep["spent"]["statement"])
    assert page.pictures == ["AUC against ε, private head", "AUC against ε, refit head"]
    assert set(sweep_plots.overview(Sweep(**sweep))) == set(SWEEP_PLOTS)


def test_a_sweep_at_one_epsilon_is_drawn_cell_by_cell(sweep, tmp_path):
    page = Page(write_report(STORED / "sweep", tmp_path / "page.html"))
    assert page.pictures == ["AUC, private head", "AUC, refit head"]
    assert f"{sweep['cells'][1]['figures']['test_auc']['mean']:.4f}" in page.text


def test_a_sweep_marks_the_weaker_assumption_of_its_sealed_cells(sweep, tmp_path):
    cell = sweep["cells"][1]
    cell |= {"method": "sealed", "protects": "labels"}
    cell["holds_against"] = "clients that follow the protocol"
    cell["figures"]["disclosed_bits_per_row"] = cell["figures"]["bytes_up"] | {"mean": 10}
    storage.write_json(tmp_path / "sweep.json", sweep)
    text = Page(write_report(tmp_path)).text
    assert text.count("|labels, against clients that follow the protocol|") == 1
    assert "cell|bits a row|" in text
    assert "|sealed|10|" in text
    assert "Not covered, in runs that are not sealed: unless" in text


def test_a_sweep_whose_winner_is_no_cell_is_refused(sweep, tmp_path):
    sweep["winners"][0] |= {"cell": "gone", "candidates": 2}
    storage.write_json(tmp_path / "sweep.json", sweep)
    with pytest.raises(InputError, match=r"sweep\.json is damaged.*gone"):
        write_report(tmp_path)


def test_too_many_lines_give_way_to_the_winners(sweep):
    won = [sweep["winners"][0] | {"cell": cell} for cell in ("c8", "k1")]
    sweep = Sweep(**regrid(sweep, "abcdefghijk", [8, 1]))
    (problem,) = sweep_tables.problems(sweep)
    lines, remark = sweep_plots.lines(sweep, problem)
    assert (len(lines), remark) == (10, "Only the first 10 of 11 lines are drawn.")
    lines, _ = sweep_plots.lines(Sweep(**sweep.as_dict() | {"winners": won}), problem)
    assert {n: [c.name for c in cells] for n, cells in lines.items()} == {"frozen": ["k1", "c8"]}


def write_bench(folder, **changes):
    columns = [{"name": "method", "unit": "text"}, {"name": "peak", "unit": "bytes"}]
    rows = [[AWKWARD, 4e6], ["split", 1e6], ["vafl", None]]
    table = {"title": "Peaks", "note": "", "columns": columns, "rows": rows, "chart": ["peak"]}
    fields = {"benchmark": "memory", "title": AWKWARD, "machine": "two cores", "notes": ["Idle."]}
    storage.write_json(folder / "bench.json", fields | {"tables": [table | changes]})


def test_a_benchmarks_bars_are_in_proportion(tmp_path):
    write_bench(tmp_path)
    page = Page(write_report(tmp_path))
    assert f"{AWKWARD}|4.0 MB|split|1.0 MB|vafl|n/a|" in page.text
    assert "Idle." in page.text
    assert page.widths == ["width:100.00%", "width:25.00%"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"rows": [["a"]]}, "one cell for each column"), ({"chart": ["method"]}, "not a numeric")],
)
def test_a_malformed_benchmark_is_refused(tmp_path, changes, message):
    write_bench(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        write_report(tmp_path)


def test_bad_input_is_refused_with_its_cause(run, tmp_path):
    def refused(message, *arguments):
        with pytest.raises(InputError, match=message):
            write_report(*arguments)

    refused("does not exist", tmp_path / "gone")
    refused("holds no run, sweep or benchmark", tmp_path)
    refused("is a folder", run, tmp_path)
    refused("not overwritten", run, run / "result.json")
    storage.write_json(run / "result.json", {})
    refused("is damaged.*'method': Field required", run)
    (run / "result.json").unlink()
    refused("has not finished", run)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A real sweep of one fine-tuning run, whose template and a class's name are awkward."""
    folder = tmp_path_factory.mktemp("tuned")
    tiny.save(folder / "model", layers=1)
    words = [(word, AWKWARD) for word in tiny.GOOD] + [(word, "no") for word in tiny.BAD]
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *words])
    config = {
        "model": {"name": "model"},
        "data": {"train": "rows.csv", "validation": "rows.csv", "label": "label"},
        "prompt": {"template": "<b> {text} {mask}", "label_words": {"no": "dull", AWKWARD: "fine"}},
        "train": {"steps": 4, "directions": 2},
    }
    (folder / "base.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    (folder / "spec.toml").write_text('config = "base.toml"\nshared_process = true')
    run_sweep(folder / "spec.toml", folder / "out")
    return folder / "out"


@pytest.mark.slow
def test_a_fine_tuning_runs_page_gives_its_scores_plan_and_text(tuned):
    (folder,) = (tuned / "runs").iterdir()
    result = storage.read_json(folder / "result.json")
    page = Page(write_report(folder), "the training data")
    (event,) = result["privacy"]["events"]
    for text in (
        *(f"{result[part]['log_loss']:.4f}" for part in ("validation", "validation_untrained")),
        *result["privacy"]["statement"],
        f"{event['noise_multiplier']:.5g}",
        f"{AWKWARD}|fine",
        "<b> {text} {mask}",
        "train.directions|2",
    ):
        assert text in page.text
    assert page.pictures == [f"Validation {m} against steps" for m in ("accuracy", "log loss")]


@pytest.mark.slow
def test_a_fine_tuning_sweeps_page_has_nothing_of_vertical_training(tuned):
    page = Page(tuned / "report.html", "the training data")
    assert "validation accuracy, untrained" in page.text
    assert not [word for word in ("refit", "client", "bytes up") if word in page.text]
    assert page.pictures == ["Accuracy, tuned model"]


def test_a_sweep_stored_without_its_kind_is_vertical(sweep, tmp_path):
    pages = []
    for stored in sweep, {key: sweep[key] for key in sweep.keys() - {"kind", "audited"}}:
        storage.write_json(tmp_path / "sweep.json", stored)
        pages.append(write_report(tmp_path).read_text())
        for cell in sweep["cells"]:
            cell.pop("model", None)
    assert pages[0] == pages[1]
