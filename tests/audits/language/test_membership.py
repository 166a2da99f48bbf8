"""The two membership games: they match the claim, spare honest runs and catch broken ones."""

import itertools
import json

import language_audits
import numpy as np
import pytest
import reviews
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from dpzv.audits.language import running, step_attack
from dpzv.audits.language.likelihood import choose_attack, evidence
from dpzv.errors import InputError, RunError
from dpzv.finetuning.config import load_finetune
from dpzv.finetuning.optimisers import FirstOrderOptimiser
from dpzv.finetuning.running import finetune
from dpzv.privacy.ledger import read_chain
from dpzv.privacy.randomness import SecretRandom

BOUND = {"audit.parts": "bound", "audit.canaries": 100, "privacy.epsilon": 1.0}
DP_SGD = {"method": "dp-sgd", "train.steps": 12, "train.batch_size": 64}
DPZERO = {"method": "dpzero", "train.steps": 8, "train.batch_size": 1000}
# A mechanism, and the model and task that it is tried on.
CASES = {
    "dp-sgd": (DP_SGD | {"model.tune": "top-k"}, "gpt2", "next-token"),
    "dp-sgd shuffled": (DP_SGD | {"privacy.sampling": "shuffle"}, "roberta", "classifier"),
    "dpzero": (DPZERO | {"train.directions": 16}, "roberta", "prompt"),
    "dpzero shuffled": (
        DPZERO
        | {
            "model.tune": "top-k",
            "train.steps": 80,
            "train.batch_size": 16,
            "train.directions": 1,
            "privacy.sampling": "shuffle",
            "audit.parts": "steps",
            "audit.canaries": 60,
        },
        "gpt2",
        "next-token",
    ),
}


def remove_noise(monkeypatch):
    for name in "normal", "bulk_normal":
        monkeypatch.setattr(SecretRandom, name, lambda self, count: torch.zeros(count).double())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_honest_run_stays_below_its_claim_and_a_noiseless_one_exits_1(
    case, tmp_path, monkeypatch, capsys
):
    settings, family, task = CASES[case]
    config = language_audits.write_config(tmp_path, BOUND | settings, family, task)
    assert language_audits.command(monkeypatch, "audit", config, "--out", tmp_path / "honest") == 0
    honest = json.loads((tmp_path / "honest/audit.json").read_text())
    assert honest["epsilon_lower_bound"] < honest["epsilon_claimed"] == 1
    assert all(bound["ceiling"] > 2 for bound in honest["bounds"].values())
    assert "does not prove privacy" in (tmp_path / "honest/report.html").read_text()

    remove_noise(monkeypatch)
    assert language_audits.command(monkeypatch, "audit", config, "--out", tmp_path / "broken") == 1
    assert "IS REFUTED" in capsys.readouterr().err
    assert "IS REFUTED" in (tmp_path / "broken/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpzero", "dp-sgd"])
def test_a_tenth_of_the_noise_is_caught(tmp_path, monkeypatch, method):
    for name in "normal", "bulk_normal":
        real = getattr(SecretRandom, name)
        monkeypatch.setattr(SecretRandom, name, lambda self, n, real=real: real(self, n) / 10)
    settings = DPZERO | {"method": method, "model.tune": "head", "audit.parts": "steps"}
    settings |= {"train.directions": 64, "audit.canaries": 300, "data.validation_fraction": 0.0}
    reviews.write(tmp_path / "train.csv", reviews.rows(300))
    reviews.write(tmp_path / "test.csv", reviews.rows(4, seed=1))
    audit = language_audits.run(tmp_path, BOUND | settings, "gpt2", "classifier")
    assert audit.verdict == "exceeded"


@pytest.mark.slow
def test_gradients_that_are_not_clipped_are_caught_on_a_part_of_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(step_attack, "_MOST_FLOATS", 100 * 500)
    monkeypatch.setattr("dpzv.privacy.clipping._scales", lambda norms, _: norms.isfinite().double())
    audit = language_audits.run(tmp_path, BOUND | DP_SGD | {"audit.parts": "steps"})
    assert audit.verdict == "exceeded"


@pytest.mark.slow
def test_one_direction_on_poisson_samples_is_caught_without_noise(tmp_path, monkeypatch):
    remove_noise(monkeypatch)
    settings = {"audit.parts": "steps", "train.directions": 1}
    settings |= {"train.steps": 40, "train.batch_size": 16}
    audit = language_audits.run(tmp_path, BOUND | settings, "roberta", "prompt")
    assert audit.verdict == "exceeded"


@pytest.mark.slow
def test_the_tuned_model_alone_gives_away_training_without_privacy(tmp_path):
    settings = {"method": "sgd", "train.steps": 60, "train.batch_size": 110, "audit.parts": "model"}
    settings |= {"train.learning_rate": 0.02, "data.train_rows": 10}
    audit = language_audits.run(tmp_path, BOUND | settings)
    assert (audit.verdict, audit.epsilon_claimed) == ("no claim", None)
    assert audit.figures["epsilon_lower_bound_model"] > 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mezo", "dp-sgd"])
@pytest.mark.parametrize("tune", ["full", "head", "top-k", "lora"])
@pytest.mark.parametrize("task", ["prompt", "classifier", "next-token"])
def test_every_task_and_mode_is_audited(method, tune, task, tmp_path):
    settings = {"method": method, "model.tune": tune, "audit.canaries": 6, "train.steps": 1}
    settings |= {"data.train_rows": 4, "data.test_rows": 0, "privacy.sampling": "shuffle"}
    audit = language_audits.run(
        tmp_path, settings, "gpt2" if task == "next-token" else "roberta", task
    )
    assert [bound.canaries for bound in audit.bounds.values()] == [6, 6]
    assert set(audit.skipped) == {"vmr", "air", "acr"}
    why = "cannot spell" if task == "next-token" else f'the task is "{task}"'
    assert sum("does not apply" in line and why in line for line in audit.summary) == 3


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
def test_a_coin_is_one_step_between_the_claimed_neighbours(sampling, tmp_path, monkeypatch):
    settings = {"method": "dp-sgd", "privacy.sampling": sampling, "audit.parts": "model"}
    settings |= {"audit.canaries": 10, "train.steps": 1, "train.batch_size": 1000}
    release, batches, plans = FirstOrderOptimiser.release, [], []

    def recorded(self, step, rows):
        batches.append(set(rows))
        return release(self, step, rows)

    monkeypatch.setattr(FirstOrderOptimiser, "release", recorded)
    for heads in 4, 5:
        monkeypatch.setattr(running, "flip_coins", lambda count, _, n=heads: np.arange(count) < n)
        language_audits.run(tmp_path, settings, out=f"out{heads}")
        result = json.loads((tmp_path / f"out{heads}/result.json").read_text())
        plans.append((result["plan"], result["privacy"]["events"]))
    assert plans[0] == plans[1]
    changed = len(batches[1] - batches[0]), len(batches[0] - batches[1])
    assert (
        changed == {"add-or-remove": (1, 0), "replace-one": (1, 1)}[result["privacy"]["neighbours"]]
    )


def test_the_game_of_the_steps_leaves_the_run_as_it_was(tmp_path):
    settings = {"method": "sgd", "audit.canaries": 10, "train.learning_rate": 0.01}
    utilities = [
        language_audits.run(tmp_path, settings | {"audit.parts": parts}, out=parts).utility
        for parts in ("bound", "model")
    ]
    assert utilities[0] == utilities[1]
    assert utilities[0].validation != utilities[0].validation_untrained


@pytest.mark.parametrize("seed", range(3))
def test_evidence_is_the_likelihood_ratio(seed):
    random = np.random.default_rng(seed)
    shares, released, noise, chance = random.normal(size=(4, 6)), random.normal(size=6), 0.7, 0.1
    found = evidence(shares @ shares.T, shares @ released, noise, chance)
    for own, share in enumerate(shares):
        others = np.delete(shares, own, 0)
        spread = noise**2 * np.eye(6) + chance * (1 - chance) * others.T @ others
        density = multivariate_normal(chance * others.sum(0), spread).logpdf
        assert found[own] == pytest.approx(density(released - share) - density(released))

    # Orthogonal canaries do not hide each other, so there the ratio is exact.
    shares = np.linalg.qr(shares.T)[0].T
    coins = np.array(list(itertools.product([0, 1], repeat=4)))
    logs = -np.square(released - coins @ shares).sum(1) / (2 * noise**2)
    exact = [logsumexp(logs[coin == 1]) - logsumexp(logs[coin == 0]) for coin in coins.T]
    assert evidence(shares @ shares.T, shares @ released, noise, 0.5) == pytest.approx(exact)


def test_a_few_sampled_canaries_get_their_exact_posterior():
    random, rate, noise = np.random.default_rng(0), 0.3, 0.8
    steps = [(random.normal(size=(3, 2)), random.normal(size=2)) for _ in range(4)]
    attack, ways = choose_attack(3, rate, noise), np.array(list(np.ndindex(2, 2, 2)))
    likelihoods = np.ones(len(ways))
    for shares, released in steps:
        attack.observe(np.ones(3, bool), shares, released)
        density = multivariate_normal(released, noise**2).pdf
        likelihoods *= [
            sum(
                np.where(drawn, rate, 1 - rate).prod() * density(drawn * coins @ shares)
                for drawn in ways
            )
            for coins in ways
        ]
    assert attack.scores() == pytest.approx(np.log(likelihoods @ ways / (likelihoods @ (1 - ways))))


@pytest.mark.slow
def test_an_audit_is_charged_once_and_never_resumed(tmp_path):
    settings = DP_SGD | BOUND | {"audit.canaries": 6, "train.steps": 1}
    settings |= {"privacy.ledger": str(tmp_path / "ledger"), "privacy.lifetime_epsilon": 1.5}
    settings |= {"privacy.lifetime_delta": 1e-4}
    assert language_audits.run(tmp_path, settings).lifetime_budget
    assert not (tmp_path / "out/server/model").exists()
    with pytest.raises(InputError, match="already holds"):
        language_audits.run(tmp_path, settings)
    with pytest.raises(InputError, match="lifetime budget"):
        language_audits.run(tmp_path, settings, out="second")
    assert not (tmp_path / "second/audit.json").exists()
    assert [round(run["epsilon"], 2) for run in read_chain(tmp_path / "ledger")[0][1:]] == [1]


@pytest.mark.slow
def test_a_refutation_survives_an_interruption(tmp_path, monkeypatch):
    def interrupted(self, step, released):
        raise KeyboardInterrupt

    remove_noise(monkeypatch)
    monkeypatch.setattr(FirstOrderOptimiser, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        language_audits.run(tmp_path, BOUND | CASES["dp-sgd"][0])
    audit = json.loads((tmp_path / "out/audit.json").read_text())
    assert (audit["verdict"], audit["complete"]) == ("exceeded", False)
    assert "STOPPED EARLY" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("name", ["audit.json", "report.html", "result.json"])
def test_an_audit_writes_nothing_over_its_lifetime_ledger(tmp_path, name):
    lifetime = {
        "ledger": str(tmp_path / "out" / name),
        "lifetime_epsilon": 2,
        "lifetime_delta": 0.1,
    }
    with pytest.raises(InputError, match=r"privacy.ledger: .* a file of its own"):
        language_audits.run(tmp_path, BOUND | DP_SGD | {"privacy": lifetime})
    assert not (tmp_path / "out" / name).exists()


def test_an_audits_run_is_private_to_its_owner_and_is_no_run_to_resume(tmp_path):
    settings = {"method": "sgd", "audit.canaries": 6, "model.save": True}
    language_audits.run(tmp_path, settings)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path.name for path in files if path.stat().st_mode & 0o077] == ["config.resolved.toml"]
    config = load_finetune(tmp_path / "out/config.resolved.toml")
    with pytest.raises(InputError, match="or an audit"):
        finetune(config, tmp_path / "out", resume=True)
    (tmp_path / "out/audit.json").unlink()  # as after a kill
    with pytest.raises(InputError, match="training rows are not those"):
        finetune(config, tmp_path / "out", resume=True)


def test_an_audit_that_cannot_be_written_is_still_shown(tmp_path, monkeypatch):
    def full(out, audit):
        raise RunError(f"cannot write {out}: No space left on device")

    monkeypatch.setattr(running, "write_audit", full)
    config, shown = (
        language_audits.write_config(tmp_path, {"method": "sgd", "audit.canaries": 6}),
        [],
    )
    with pytest.raises(RunError, match="cannot write"):
        running.audit_language(config, {}, tmp_path / "out", shown.append)
    assert sum("guesses at 6 canaries" in line for line in shown) == 2
