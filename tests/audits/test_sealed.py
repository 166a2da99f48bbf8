"""The audit of sealed training: its games catch faults, and its attack finds what scores tell."""

import json
import math
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from federations import write_federation

from dpzv.audits.vertical import audit_vertical
from dpzv.errors import InputError
from dpzv.privacy.ledger import read_chain
from dpzv.report.audit import audit_page
from dpzv.vertical.sealed.server import SealedServer
from simulations.audit_faults import FAULTS, LABEL_FAULTS

RANDOMISED = {"method": "sealed", "sealed.labels": "randomised"}
ENCRYPTED = {"method": "sealed", "sealed.labels": "encrypted"}
BOUND = {"audit.parts": "bound"}
FEW = {"audit.canaries": 128, "audit.guesses": 40}  # each sum costs a ciphertext


def relabel(federation, kind):
    """Three classes or a regression, and a column at the server."""
    path, random = federation.parent / "labels.csv", np.random.default_rng(0)
    labels = random.choice(list("abc"), 600) if kind == "classes" else random.uniform(2, 9, 600)
    pd.read_csv(path).assign(y=labels, own=random.normal(size=600)).to_csv(path, index=False)
    return {} if kind == "classes" else {"server.label_range": [2.0, 9.0]}


def test_randomised_labels_audit_close_to_their_epsilon(run_audit):
    audit = run_audit(RANDOMISED | BOUND)
    bound, keep = audit.bounds["replies"], math.e / (1 + math.e)
    assert (audit.epsilon_claimed, audit.verdict) == (1, "not exceeded")
    assert bound.correct / bound.guesses == pytest.approx(keep, abs=0.06)
    assert 0.6 < audit.epsilon_lower_bound < 1
    assert list(audit.skipped) == ["head"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two", "classes", "regression"])
@pytest.mark.parametrize("fault", ["none", *LABEL_FAULTS])
def test_labels_that_are_kept_too_often_are_caught(run_audit, federation, kind, fault):
    settings = {} if kind == "two" else relabel(federation, kind)
    with LABEL_FAULTS.get(fault, nullcontext()):
        audit = run_audit(RANDOMISED | BOUND | settings)
    assert audit.verdict == ("not exceeded" if fault == "none" else "exceeded")


def test_labels_that_are_drawn_anew_for_each_request_are_caught(run_audit, monkeypatch):
    monkeypatch.setattr(SealedServer, "_release", lambda self, stream, compute: compute())
    assert run_audit(RANDOMISED | BOUND).verdict == "exceeded"


@pytest.mark.slow
@pytest.mark.seal
@pytest.mark.parametrize("fault", ["none", "a tenth of the noise"])
def test_too_little_noise_on_the_sums_or_the_head_is_caught(run_audit, fault):
    settings = {"sealed.rounds": 2, "privacy.head_share": 0.5}
    with FAULTS.get(fault, nullcontext()):
        audit = run_audit(ENCRYPTED | BOUND | FEW | settings)
    assert (audit.epsilon_claimed, list(audit.bounds)) == (1, ["replies", "head"])
    assert [bound.epsilon > 1 for bound in audit.bounds.values()] == [fault != "none"] * 2
    assert all("deviates" in text for text in (" ".join(audit.summary), audit_page(audit)))


@pytest.mark.slow
@pytest.mark.seal
@pytest.mark.parametrize("kind", ["classes", "regression"])
def test_sums_without_noise_give_every_label_away(run_audit, federation, kind):
    settings = relabel(federation, kind) | {"privacy.epsilon": math.inf, "sealed.rounds": 2}
    audit = run_audit(ENCRYPTED | BOUND | settings | {"audit.canaries": 40, "audit.guesses": 24})
    assert [bound.correct for bound in audit.bounds.values()] == [24, 24]


@pytest.mark.slow
def test_the_gain_is_what_scores_add_to_the_servers_own_columns(run_audit, tmp_path):
    config, hostile = write_federation(tmp_path / "wide", rows=2000), "<script>"
    ids, random = [f"c{row:05}" for row in range(2000)], np.random.default_rng(0)
    driver, idle, shared, luck = random.normal(size=(4, 2000))
    tables = {
        "labels": {"y": np.where(driver + luck > 0, "yes", "no"), "copy": shared},
        "bank": {hostile: driver, "idle": idle, "shared": shared},
    }
    for name, columns in tables.items():
        pd.DataFrame({"id": ids} | columns).to_csv(config.parent / f"{name}.csv", index=False)
    settings = {"audit.parts": "features", "audit.clients": "bank", "privacy.epsilon": 8.0}
    audit = run_audit(RANDOMISED | settings | {"model.embedding_dim": None}, config)
    few, many = audit.disclosure.attacks
    assert (few.known, many.known) == (50, 350)
    scored, unused, held = (many.columns[name] for name in (hostile, "idle", "shared"))
    assert scored.alone == pytest.approx(1 / math.pi, abs=0.06)  # R² of x on the sign of x + noise
    assert scored.sealed > 0.85
    assert unused.sealed < 0.1 < 0.9 < unused.open
    assert held.alone > 0.98
    assert (many.sealed.worst_column, many.open.worst_column) == (hostile, "idle")
    assert many.sealed.mean == pytest.approx((scored.sealed - scored.alone) / 3, abs=0.04)
    assert f"by {many.sealed.worst:.2f} on '<script>' (open protocol:" in " ".join(audit.summary)
    page = audit_page(audit)
    assert f"{many.sealed.worst:.2f} (&lt;script&gt;)" in page
    assert hostile not in page


@pytest.mark.slow
def test_only_the_run_on_real_labels_is_charged(federation, tmp_path):
    ledger = tmp_path / "lifetime.jsonl"
    budget = {"ledger": str(ledger), "lifetime_epsilon": 1.5, "lifetime_delta": 1e-3}
    settings = RANDOMISED | {f"privacy.{key}": value for key, value in budget.items()}
    settings |= {"privacy.epsilon": 1.0, "audit.known_rows": 100, "audit.clients": "bank"}
    audit_vertical(federation, settings, tmp_path / "out")
    stored = json.loads((tmp_path / "out" / "audit.json").read_text())
    assert (stored["epsilon_claimed"], stored["holds_against"]) == (1, "any client")
    assert stored["epsilon_lower_bound"] == stored["bounds"]["replies"]["epsilon"]
    assert [attack["known"] for attack in stored["disclosure"]["attacks"]] == [100]
    assert [run["epsilon"] for run in read_chain(ledger)[0][1:]] == [1]
    with pytest.raises(InputError, match=r"takes 1 run .* Nothing was spent"):
        audit_vertical(federation, settings, tmp_path / "again")
    assert not (tmp_path / "again" / "audit.json").exists()
