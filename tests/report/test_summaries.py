"""The terminal and the run's page, from a released result and from a sealed one."""

import json
import re
from html import unescape
from pathlib import Path

import pytest

from dpzv import storage
from dpzv.report.summaries import show_findings, show_result
from dpzv.report.wording import chance
from dpzv.report.writing import write_report
from dpzv.runs.results import Findings, VerticalResult

STORED = Path(__file__).parents[1] / "release" / "9ee87c9" / "stored"
TERMS = {"labels": "encrypted", "rounds": 2, "scores": 1, "bits": 5}
DISCLOSURE = {
    "holds_against": "clients that follow the protocol",
    "guess_chance": 0.5533,
    "learns": {"server": "a few <b>bits</b>\x1b[2J", "clients": "noisy sums"},
}
SAID = (
    "What the server learns: a few <b>bits</b>\\x1b[2J",
    "What the clients learn: noisy sums",
    "ε holds against clients that follow the protocol.",
    "guessing one coin-flip label is 55%.",
)
SENDS = "with encrypted labels. For each row, a client sends 2 rounds × 1 score × 5 bits."


@pytest.fixture
def released():
    return json.loads((STORED / "finished" / "result.json").read_text())


@pytest.fixture
def sealed(released):
    client = {"peak_memory_bytes": None, "uploads_reveal_columns": False}
    parties = {
        name: party if name == "server" else party | client | {"disclosed_bits_per_row": 10}
        for name, party in released["parties"].items()
    }
    return released | {
        "method": "sealed",
        "protocol": "sealed",
        "sealed": TERMS,
        "plan": {"streams": {}},
        "privacy": released["privacy"] | DISCLOSURE | {"statement": ["The guarantee."]},
        "parties": parties,
        "staleness": None,
        "calibration": None,
    }


def page_text(folder, fields):
    storage.write_json(folder / "result.json", fields)
    body = write_report(folder).read_text(encoding="utf-8").partition("<body>")[2]
    text = re.sub("<[^>]*>", " ", re.sub("</?b>", "", body))
    return " ".join(unescape(text).split())


def test_a_released_result_in_the_terminal(released, capsys):
    show_result(VerticalResult(**released))
    shown = " ".join(capsys.readouterr().out.split())
    assert "refit head (not private) 0.8750 0.9333 0.9570 0.1279 private head 0.8125" in shown
    assert "server alone: AUC gain +0.2750 (95% interval +0.0709 to +0.5062): better." in shown
    assert all(line in shown for line in released["privacy"]["statement"])
    assert "learns" not in shown


def test_a_sealed_run_says_what_each_side_learns(sealed, capsys, tmp_path):
    show_result(VerticalResult(**sealed))
    shown, page = capsys.readouterr().out, page_text(tmp_path, sealed)
    for text in shown, page:
        assert [line for line in SAID if line not in text] == []
        assert not re.search("Staleness|Learning curves|reveal", text)
    order = "refit head (not", "against the server alone", *SAID, "peak memory", "Method sealed"
    assert sorted(order, key=shown.index) == list(order)
    assert shown.split()[:3] == ["on", "test", "rows"]
    assert SENDS in page
    assert "bank 10 telecom 10" in page


def test_without_an_epsilon_nothing_is_said_to_hold(sealed, capsys, tmp_path):
    sealed["privacy"] |= {"epsilon": None, "not_private_because": "the noise is seeded"}
    show_result(VerticalResult(**sealed))
    for text in capsys.readouterr().out, page_text(tmp_path, sealed):
        assert "not private" in text.lower()
        assert not re.search("holds against|55%", text)


def test_a_sealed_check_says_the_same_before_anything_is_spent(capsys):
    findings = Findings(
        protocol="sealed",
        method="sealed",
        rows={"train": 70, "validation": 10, "test": 20},
        plan={"epsilon": 1, "delta": 1e-5, "events": [], "streams": {}},
        sealed=TERMS,
        privacy=DISCLOSURE,
        parties={"bank": {"rows": 120, "width": 2, "disclosed_bits_per_row": 10}},
    )
    show_findings(findings)
    shown = capsys.readouterr().out
    assert [line for line in (*SAID, SENDS) if line not in shown] == []
    assert "120 rows, 100 in the overlap, 20 lost" in shown
    assert "10 bits from bank." in shown
    assert "measurements" not in shown


def test_a_chance_is_not_rounded_to_a_pure_guess():
    assert [chance(share) for share in (0.504, 0.7311, 0.997)] == ["50.4%", "73%", "99.7%"]


def test_a_lost_client_upload_noise_and_lost_rows_are_shown(released, capsys, tmp_path):
    unknown = dict.fromkeys(("pid", "device", "peak_memory_bytes"))
    released["parties"]["bank"] |= unknown | {"lost": True, "rows": 200, "rows_lost": 40}
    released["parties"]["telecom"] |= {"upload_epsilon": 50, "upload_delta": 1e-6}
    released["rows"]["unlabelled"] = 1
    show_result(VerticalResult(**released))
    assert "bank lost 40 12 10.9 kB 539 B n/a" in " ".join(capsys.readouterr().out.split())
    page = page_text(tmp_path, released)
    assert "bank lost 12 0 10.9 kB 539 B n/a" in page
    assert "telecom have noise of their own: ε = 50 and δ = 1e-06 against the server." in page
    assert "bank 200 40 20.0%" in page
    assert "1 row had no label." in page
