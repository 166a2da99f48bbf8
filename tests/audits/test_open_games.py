"""The audit has teeth: the real mechanism passes, and each fault in it is caught."""

from contextlib import nullcontext

import pandas as pd
import pytest
from federations import REPOSITORY, require_data

from dpzv.errors import InputError
from simulations.audit_faults import FAULTS

REPLIES = {"audit.parts": "replies", "train.directions": 32}
HEAD = {"audit.parts": "head", "method": "frozen", "head.steps": 60}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", *FAULTS])
@pytest.mark.parametrize("game", [REPLIES, HEAD], ids=["replies", "head"])
def test_faults_are_caught(run_audit, game, fault):
    with FAULTS.get(fault, nullcontext()):
        audit = run_audit(game)
    assert audit.epsilon_claimed == 1
    assert audit.verdict == ("not exceeded" if fault == "none" else "exceeded")


@pytest.mark.slow
def test_the_published_formula_on_mnist_at_batch_64(run_audit):
    """Reduced to one epoch of 10,000 rows, two clients and a short training of the head."""
    settings = {
        "data.root": str(require_data("mnist")),
        "data.rows": 13_000,
        "data.clients": 2,
        "train.batch_size": 64,
        "train.epochs": 1,
        "audit.parts": "replies",
    }
    config = REPOSITORY / "configs" / "mnist.toml"
    assert run_audit(settings | {"privacy.accounting": "paper"}, config).epsilon_lower_bound > 3
    assert run_audit(settings, config).epsilon_lower_bound < 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpzv", "zoo-vfl", "czofo", "vafl", "split", "label-rr"])
def test_every_method_without_noise_gives_its_labels_away(run_audit, method):
    settings = {"method": method, "privacy.epsilon": float("inf"), "train.directions": 16}
    audit = run_audit(settings | {"audit.parts": "replies", "train.direction_shape": "dense"})
    assert (audit.verdict, audit.epsilon_claimed) == ("no claim", None)
    assert audit.bounds["replies"].correct == audit.bounds["replies"].guesses


@pytest.mark.slow
def test_a_zeroth_order_head_without_noise_does_too(run_audit):
    settings = {"method": "zoo-vfl", "privacy.epsilon": float("inf"), "head.steps": 200}
    assert run_audit(settings | {"audit.parts": "head"}).epsilon_lower_bound > 1


def test_randomised_labels_audit_close_to_their_epsilon(run_audit):
    audit = run_audit({"method": "label-rr", "audit.parts": "bound", "audit.guesses": 300})
    assert 0.5 < audit.epsilon_lower_bound < 1
    assert "randomised" in audit.skipped["head"]
    assert audit.bounds["replies"].confidence == 0.95


@pytest.mark.slow
def test_a_regression_with_the_servers_own_columns_and_a_users_head(run_audit, federation):
    folder = federation.parent
    pd.read_csv(folder / "bank.csv").rename(columns={"x0": "y"}).to_csv(
        folder / "labels.csv", index=False
    )
    (folder / "net.py").write_text(
        "from torch import nn\n"
        "def head(i, o): return nn.Sequential(nn.Linear(i, 8), nn.ReLU(), nn.Linear(8, o))\n"
    )
    settings = {"server.label_range": [-5.0, 5.0], "model.head": f"{folder / 'net.py'}:head"}
    with FAULTS["a tenth of the noise"]:
        audit = run_audit(settings | REPLIES | {"audit.parts": "bound", "head.steps": 60})
    assert [bound.confidence for bound in audit.bounds.values()] == [0.975, 0.975]
    assert audit.bounds["replies"].epsilon > 1
    assert audit.bounds["head"].epsilon > 0.5


def test_parts_that_do_not_apply_are_named(run_audit):
    frozen = run_audit({"method": "frozen", "audit.parts": "replies"})
    assert (frozen.verdict, frozen.epsilon_lower_bound) == ("not tested", None)
    assert "sends no replies" in frozen.skipped["replies"]
    paper = run_audit({"privacy.accounting": "paper", "head.private": False, "audit.parts": "head"})
    assert "head.private" in paper.skipped["head"]


def test_the_stakes_are_the_users_and_must_fit_the_table(run_audit):
    settings = {"audit.canaries": 420, "audit.guesses": 7, "audit.confidence": 0.8}
    bound = run_audit(REPLIES | settings).bounds["replies"]
    assert (bound.canaries, bound.guesses, bound.confidence) == (420, 7, 0.8)
    with pytest.raises(InputError, match=r"audit\.canaries is 421, but there are only 420"):
        run_audit(REPLIES | {"audit.canaries": 421})
