"""A method from outside the package: it learns, dpzv guards its releases, and no peer loads it."""

import json
import math
import shutil

import pytest
import torch
from federations import REPOSITORY, run_command
from scipy.stats import norm

import dpzv
from dpzv.config import load_config
from dpzv.config.settings import shared_settings
from dpzv.flower.shared_config import accept
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.report.writing import write_report
from dpzv.vertical.open import methods
from dpzv.vertical.open.methods.base import Link, Upload

MEMORY = {"network.transport": "memory"}
FAULTS = """
from methods import *

class Mixing(Signs):
    def answer(self, step, gradients, differences):
        return gradients - gradients.mean(0)

class Summing(OneSided):
    def answer(self, step, gradients, differences):
        return super().answer(step, gradients, differences).sum(0)

class Short(Signs):
    def gradient(self, *arguments):
        return super().gradient(*arguments)[:1]

class Mute(Signs):
    differences = 2

class Stranger:
    pass
"""


@pytest.fixture
def config(federation, monkeypatch):
    monkeypatch.setattr(methods, "_external", {})
    monkeypatch.syspath_prepend(federation.parent)
    shutil.copy(REPOSITORY / "examples/methods.py", federation.parent)
    federation.with_name("faults.py").write_text(FAULTS)

    def naming(method):
        text = federation.read_text().split("\n", 1)[1]
        federation.write_text(f'method = "{method}"\n{text}')
        return federation

    return naming


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transport"), [("methods:Signs", "memory"), ("methods:OneSided", "grpc")]
)
def test_it_learns_under_the_ledger_and_its_run_opens_without_its_code(
    config, tmp_path, name, transport
):
    settings = {"network.transport": transport, "train.epochs": 6, "model.init": "random"}
    settings |= {"model.embedding_dim": 1, "privacy.epsilon": 50}
    path, out = config(name), tmp_path / "run"
    result = dpzv.simulate(path, out, settings=settings)
    assert result["test_refit"]["auc"] > 0.9
    privacy = result["privacy"]
    assert (result["method"], privacy["protects"]) == (name, "labels")
    assert 49 < privacy["epsilon"] <= 50
    assert any("rests on its code" in line for line in privacy["statement"])
    assert '"bank"' in (out / "server/ledger.jsonl").read_text()

    methods._external.clear()
    path.with_name("methods.py").unlink()
    assert name in write_report(out / "bank").read_text()
    tables = {party: path.with_name(f"{party}.csv") for party in ("bank", "telecom")}
    assert len(dpzv.predict(out, tables)) == 600


@pytest.mark.parametrize("name", ["methods:Signs", "methods:OneSided"])
def test_one_label_moves_a_reply_by_at_most_twice_the_clip_under_the_planned_noise(config, name):
    methods.load_method(load_config(config(name)).method)
    method = methods.method_class(name)(Link("bank", 400, 400 if "Signs" in name else 4, "unit", 0))
    torch.manual_seed(0)
    gradients, shape = torch.randn(8, 400), method.differences_shape(8)
    upload, other = Upload(gradients, shape and torch.randn(shape)), gradients.clone()
    other[3] *= -1

    def reply(rows, multiplier, seed=0):
        mechanism = GaussianMechanism(Noise(clip=0.5, multiplier=multiplier), SecretRandom(seed))
        return method.answer(0, rows, upload, mechanism) * 8

    assert torch.dist(reply(gradients, 0), reply(other, 0)) == pytest.approx(1.0)
    noise = torch.stack([reply(gradients, 3, seed) - reply(gradients, 0) for seed in range(200)])
    assert noise.std() == pytest.approx(1.5, rel=0.08)


def test_its_replies_keep_to_epsilon_by_the_closed_form(config, tmp_path):
    result = dpzv.simulate(config("methods:OneSided"), tmp_path / "run", settings=MEMORY)
    replies = next(event for event in result["privacy"]["events"] if event["name"] == "replies")
    assert replies["count"] == 2 * 2  # clients × epochs
    mu = 2 * math.sqrt(replies["count"]) / replies["noise_multiplier"]
    assert mu > 1
    assert norm.cdf(mu / 2 - 8 / mu) - math.exp(8) * norm.cdf(-mu / 2 - 8 / mu) < 1e-5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("faults:Mixing", "one row's gradient changes another row's term"),
        ("faults:Summing", r"`answer` must give floats of shape \[16, 16\], not .* \[16\]"),
        ("faults:Short", "must give 2 tensors"),
        ("faults:Mute", "needs `upload`"),
        ("faults:Stranger", "subclass of dpzv.Method"),
        ("faults:Absent", "cannot load"),
        ("dpzv:Method", "abstract"),
    ],
)
def test_a_fault_is_named_before_anything_is_spent(config, tmp_path, name, message):
    with pytest.raises(dpzv.InputError, match=message):
        dpzv.simulate(config(name), tmp_path / "run", settings=MEMORY)
    assert not list(tmp_path.rglob("ledger*"))


def test_a_peers_word_loads_nothing_and_a_peer_learns_no_path(config, tmp_path):
    (trap := tmp_path / "trap.py").write_text("raise SystemExit")
    with pytest.raises(dpzv.InputError, match="not the one in this party's config"):
        methods.method_class(f"{trap}:Trap")
    with pytest.raises(dpzv.InputError, match="not built in"):
        accept({"method": f"{trap}:Trap"}, {})
    told = shared_settings(load_config(config("methods:Signs")), "bank", False)
    assert told["method"] == "'methods:Signs'"


@pytest.mark.slow
def test_it_is_audited_and_benchmarked(config, tmp_path):
    path = config("methods:OneSided")
    few = {"epsilons": 8, "methods": "methods:OneSided", "directions": 2, "widths": 2}
    audit = dpzv.audit(path, tmp_path / "audit", settings={"audit": few})
    assert (audit["method"], audit["verdict"]) == ("methods:OneSided", "not exceeded")
    assert audit["epsilon_lower_bound"] > 0
    assert [run["method"] for run in audit["labels"]["runs"]] == ["methods:OneSided"]

    options = "--method", f"{path.with_name('methods.py')}:Signs", "--target", 1
    done = run_command(
        "bench", "communication", "--config", path, "--out", tmp_path / "b", *options
    )
    assert done.returncode == 0, done.stderr
    assert "methods:Signs" in json.dumps(json.loads((tmp_path / "b/bench.json").read_text()))
