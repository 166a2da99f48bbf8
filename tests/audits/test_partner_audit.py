"""A client measures, on its own file alone, how well its columns could be rebuilt."""

import numpy as np
import pandas as pd
import pytest
from pages import AWKWARD, Page

from dpzv.audits.partner import audit_partner
from dpzv.errors import InputError

CONFIG = """\
privacy = { epsilon = 8.0, ledger = "budget.jsonl", lifetime_epsilon = 1.0, lifetime_delta = 1e-4 }
server = { data = "absent.csv", label = "y", threshold = 0.2 }
clients.bank = { data = "bank.csv", id = ["branch", "number"], drop = ["late"] }
clients.telecom = { data = "absent too.csv" }
"""
RANDOMISED = {"method": "sealed", "sealed.labels": "randomised"}


@pytest.fixture
def audit(tmp_path):
    """`late` follows `debt`, and all else is independent."""
    random, rows = np.random.default_rng(0), 1200
    debt = random.uniform(size=rows)
    table = {"branch": "north", "number": range(rows), "debt": debt, "same": 1}
    table[AWKWARD] = random.choice(["a", "b", "c"], rows)
    table["late"] = np.where(random.uniform(size=rows) < debt, "yes", "no")
    pd.DataFrame(table).to_csv(tmp_path / "bank.csv", index=False)
    (tmp_path / "run.toml").write_text(CONFIG)
    return lambda settings, party="bank": audit_partner(
        tmp_path / "run.toml", settings, tmp_path / "out", lambda line: None, party=party
    )


def test_a_steered_score_gives_a_column_as_far_as_its_bits_allow(audit):
    """One bit halves an even spread, which leaves a quarter of its variance."""
    pytest.importorskip("seal")
    found = audit({"method": "sealed", "sealed.labels": "encrypted", "sealed.max_bits_per_row": 1})
    assert found.sealed.bits == 1
    assert found.columns["debt"].steered == pytest.approx(0.75, abs=0.04)
    assert 0.25 < found.columns[AWKWARD].steered < 0.53  # at best, one category of three


def test_an_honest_score_tells_of_the_columns_that_its_label_follows(audit, tmp_path):
    found = audit(RANDOMISED | {"audit.stand_in": "late"})
    debt, other = found.columns["debt"], found.columns[AWKWARD]
    assert (found.sealed.bits, list(found.columns)) == (10, ["debt", AWKWARD])
    assert debt.label_alone == pytest.approx(1 / 3, abs=0.08)
    assert debt.honest > 0.75
    assert other.honest < 0.5 < 0.9 < other.steered
    text = Page(tmp_path / "out/report.html", "that client").text
    assert f"|{AWKWARD}|{other.label_alone:.2f}|{other.honest:.2f}|{other.steered:.2f}|" in text
    assert "no upper bound" in text
    files = {path.name for path in tmp_path.rglob("[!.]*.*")}
    assert files == {"bank.csv", "run.toml", "audit.json", "report.html"}


def test_open_uploads_give_every_column(audit):
    found = audit({"method": "dpzv", "train.steps": 4, "model.embedding_dim": 4})
    assert min(column.open for column in found.columns.values()) > 0.95


@pytest.mark.parametrize(
    ("settings", "party", "cause"),
    [
        ({}, "server", "unknown client name"),
        ({}, "telecom", "absent too.csv"),
        ({"audit.stand_in": "late"}, "bank", 'is for method = "sealed"'),
        (RANDOMISED | {"audit.stand_in": "gone"}, "bank", "gone"),
        (RANDOMISED | {"audit.stand_in": "same"}, "bank", "'same' .* Name another"),
        ({"audit.canaries": 10}, "bank", "canaries"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(audit, tmp_path, settings, party, cause):
    with pytest.raises(InputError, match=cause):
        audit(settings, party)
    assert not (tmp_path / "out").exists()
