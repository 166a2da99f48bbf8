"""`dpzv audit` as a user meets it: exit codes, files, options and the lifetime budget."""

import json
import sys

import pytest

from dpzv.audits.vertical import audit_vertical
from dpzv.cli import main
from dpzv.errors import InputError
from dpzv.privacy.ledger import read_chain
from simulations.audit_faults import FAULTS

QUICK = ("privacy.epsilon=1", "head.steps=20", "train.directions=32")


@pytest.fixture
def dpzv(monkeypatch, capsys):
    """The command in this process: its exit code, and all that it printed."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("dpzv.cli.auditing.show_logs", lambda: None)

    def run(*arguments, settings=()):
        flags = [part for setting in settings for part in ("--set", setting)]
        monkeypatch.setattr(sys, "argv", ["dpzv", *map(str, arguments), *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_a_whole_audit_leaves_two_files_and_no_model(dpzv, federation, tmp_path):
    federation.write_text(federation.read_text() + "[audit]\nepsilons = [1]\ndirections = [32]\n")
    out = tmp_path / "out"
    code, shown = dpzv("audit", federation, "--out", out, settings=(*QUICK, "audit.widths=2"))
    audit, page = json.loads((out / "audit.json").read_text()), (out / "report.html").read_text()
    assert code == 0
    assert (audit["format_version"], audit["kind"], audit["epsilon_claimed"]) == (1, "vertical", 1)
    assert audit["epsilon_lower_bound"] < 1
    assert (list(audit["bounds"]), audit["skipped"]) == (["replies", "head"], {})
    assert all("does not prove privacy" in text for text in (shown, audit["caveat"], page))
    assert all(words in page for words in ("about the labels", "server rebuild"))
    assert {path.name for path in out.iterdir()} == {"audit.json", "report.html", ".audit.lock"}

    code, shown = dpzv("audit", federation, "--out", out)
    assert (code, "already holds an audit" in shown) == (2, True)
    (out / "result.json").write_text("{}")
    assert dpzv("report", out, "--out", tmp_path / "again.html")[0] == 0
    assert (tmp_path / "again.html").read_text() == page


def test_a_refuted_claim_is_said_loudly_and_exits_1(dpzv, federation, tmp_path):
    settings = (*QUICK, "audit.parts=replies")
    with FAULTS["no clipping"]:
        code, shown = dpzv("audit", federation, "--out", tmp_path / "out", settings=settings)
    assert code == 1
    assert "THE CLAIM OF ε = 1 IS REFUTED" in shown
    assert '<p class="alarm">THE CLAIM' in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["audit.confidense=0.9"], "Did you mean 'audit.confidence'"),
        (["audit.confidence=95"], "audit.confidence must be less"),
        (["audit.confidence=nan"], "audit.confidence must be"),
        (["audit.parts=all"], "'bound', 'replies'"),
        (["audit.parts=[]"], "audit.parts"),
        (["audit.methods=sgd"], "must be among dpzv"),
        (["audit.epsilons=[0]"], "audit.epsilons"),
        (["audit.canaries=5", "audit.guesses=6"], "more than the 5 canaries"),
        (["audit.clients=shop"], "none of the clients bank, telecom"),
        (["audit=3"], "is a section"),
        (["privacy.epsilom=1"], "privacy.epsilon"),
    ],
)
def test_bad_options_exit_2_and_create_nothing(dpzv, federation, tmp_path, settings, words):
    code, shown = dpzv("audit", federation, "--out", tmp_path / "out", settings=settings)
    assert code == 2
    assert words in shown
    assert not (tmp_path / "out").exists()


def test_jobs_must_be_positive(dpzv, federation, tmp_path):
    code, shown = dpzv("audit", federation, "--out", tmp_path / "out", "--jobs", 0)
    assert (code, "--jobs" in shown) == (2, True)


@pytest.mark.slow
def test_only_runs_on_real_labels_are_charged_and_all_or_none(federation, tmp_path, run_audit):
    ledger, folders = tmp_path / "lifetime.jsonl", (tmp_path / f"out{n}" for n in range(9))
    settings = {
        "privacy.epsilon": 1.0,
        "head.steps": 20,
        "privacy.ledger": str(ledger),
        "privacy.lifetime_epsilon": 2.5,
        "privacy.lifetime_delta": 1e-3,
    }

    def charged_after(more):
        audit_vertical(federation, settings | more, next(folders))
        return [round(run["epsilon"], 1) for run in read_chain(ledger)[0][1:]]

    assert charged_after({"audit.directions": 8, "audit.widths": 2}) == [1.0]
    for more, words in [
        ({"audit.methods": "split,vafl"}, "takes 2 runs.*needs epsilon = (2|1.99)"),
        ({"audit.epsilons": float("inf")}, "not private"),
    ]:
        with pytest.raises(InputError, match=words):
            charged_after(more)
    assert charged_after({"audit.parts": "bound", "privacy.epsilon": 8.0}) == [1.0]


@pytest.mark.slow
def test_the_bounds_never_see_a_real_label(run_audit, federation):
    before = run_audit({"audit.parts": "bound", "privacy.epsilon": 8.0})
    path = federation.parent / "labels.csv"
    path.write_text(path.read_text().replace("yes", "no", 200))
    assert run_audit({"audit.parts": "bound", "privacy.epsilon": 8.0}) == before


def test_what_was_measured_outlives_an_interruption(federation, tmp_path, run_audit):
    def announce(line):
        if line.startswith("labels"):
            raise KeyboardInterrupt

    settings = {"audit.parts": "replies,labels", "audit.methods": "dpzv", "audit.epsilons": 8}
    with pytest.raises(KeyboardInterrupt):
        audit_vertical(federation, settings, tmp_path / "out", announce)
    audit = json.loads((tmp_path / "out" / "audit.json").read_text())
    assert list(audit["bounds"]) == ["replies"]
    assert not audit["complete"]
    assert "stopped before" in audit["skipped"]["labels"]
