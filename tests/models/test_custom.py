"""Users' modules: each one works, or is refused with its true cause before any budget is spent."""

import threading

import numpy as np
import pytest
import torch
from federations import make_frames
from torch import nn
from torch.nn import functional

import dpzv
from dpzv.config import build_config
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.custom import build
from dpzv.models.task import Task
from dpzv.vertical.open.encoder import EncoderSpec
from dpzv.vertical.open.head import build_head
from dpzv.vertical.open.hyperparameters import derive_plan
from dpzv.vertical.open.spec import EncoderInfo

COUNTS = Counts(train=100, validation=10, test=10)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Around(nn.Module):
    """A linear layer, run by `function(module, rows)`."""

    def __init__(self, inputs, outputs, function):
        super().__init__()
        self.linear, self.function = nn.Linear(inputs, outputs), function

    def forward(self, rows):
        return self.function(self, rows)


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.gru = nn.GRU(1, outputs, batch_first=True)

    def forward(self, rows):
        return self.gru(rows[:, :, None])[0][:, -1]


class ExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


class Locked(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.lock = threading.Lock()


def around(function):
    return lambda inputs, outputs: Around(inputs, outputs, function)


def scripted(inputs, outputs):
    return torch.jit.script(nn.Linear(inputs, outputs))


def spectral(inputs, outputs):
    return nn.utils.parametrizations.spectral_norm(nn.Linear(inputs, outputs))


def zeroed(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    return layer


def erasing(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.GroupNorm(4, 4), nn.Linear(4, outputs))


DROPOUT = around(lambda m, rows: m.linear(functional.dropout(rows, 0.1)))
DETACHED = around(lambda m, rows: m.linear(rows).detach())
SQUEEZING = around(lambda m, rows: m.linear(rows[:, None]).squeeze().log_softmax(1))
IN_PLACE = around(lambda m, rows: m.linear(rows.mul_(2)))


def config_for(method):
    tree = {"method": method, "server": {"label": "y"}, "clients": {"c": {}}}
    return build_config(tree, {"privacy.epsilon": np.inf})


def encoder(source, method):
    spec = EncoderSpec("c", source, None, seed=0)
    return spec.prepare(config_for(method), COUNTS, 4, False, torch.device("cpu"))[0]


def head(source, method):
    offer = EncoderInfo(width=4, columns=4, features=4, per_unit=True, trainable=True, fitted=False)
    return build_head(
        derive_plan(config_for(method), COUNTS, Task(classes=("a", "b")), {"c": offer}), source
    )


@pytest.mark.parametrize(
    ("source", "method", "cause"),
    [
        (spectral, None, r"changes its state \(the buffer .*\.eval\(\)"),
        (around(lambda m, rows: m.linear(rows) + np.random.random()), None, "outside PyTorch"),
        (lambda i, o: nn.Sequential(nn.LSTM(i, 4), nn.Linear(4, o)), None, "'1'.*got a tuple"),
        (nn.GRU, None, "returns a tuple"),
        (around(lambda m, rows: m.linear(rows).long()), None, "torch.int64"),
        (around(lambda m, rows: m.linear(rows.view(16, 4))), None, r"shape \[2, 4\]"),
        (around(lambda m, rows: m.linear(rows) * unknown), None, "NameError.*defined.$"),  # noqa: F821
        (Locked, None, "cannot be copied.*lock"),
        (ExtraState, "frozen", "cannot be saved.*'_extra_state' is a dict"),
        (DROPOUT, "dpzv", "random numbers"),
        (scripted, "zoo-vfl", "TorchScript"),
        (DETACHED, "vafl", "backpropagation"),
        (DETACHED, "czofo", "backpropagation"),
    ],
)
def test_an_encoder_is_refused_with_its_true_cause(source, method, cause):
    with pytest.raises(InputError, match=cause) as caught:
        encoder(source, method)
    assert "the encoder of client 'c'" in str(caught.value)
    assert "mixes rows" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Recurrent, "vmap"),
        (around(lambda m, rows: m.linear(rows if rows.isfinite().all() else -rows)), "vmap"),
        (DROPOUT, "random numbers"),
        (scripted, "TorchScript"),
        (ExtraState, "cannot be saved"),
        (lambda i, o: nn.Linear(i, o).requires_grad_(False), "no trainable weights"),
        (nn.Linear(4, 3), "must have 2 outputs.* has 3"),
    ],
)
def test_a_head_is_refused_with_its_true_cause(source, cause):
    with pytest.raises(InputError, match=f"^the head .*{cause}"):
        head(source, "dpzv")


@pytest.mark.parametrize(
    ("source", "method", "warning"),
    [
        (erasing, "dpzv", "does not depend on its input, so"),
        (zeroed, "frozen", "until it is trained"),
        (around(lambda m, rows: m.linear(rows).round()), "vafl", "training cannot improve"),
        (around(lambda m, rows: m.linear(rows.log())), "dpzv", "NaN"),
        (around(lambda m, rows: m.linear(rows) / len(rows)), "dpzv", "size of the batch"),
        (DROPOUT, "vafl", "scores change from call to call"),
    ],
)
def test_an_encoder_that_runs_but_spoils_scores_gets_a_warning(source, method, warning, caplog):
    encoder(source, method)
    (record,) = caplog.records
    assert warning in record.message
    assert "client 'c'" in record.message


def test_a_head_that_ignores_its_input_gets_a_warning(caplog):
    head(erasing, "frozen")
    assert "the output of the head does not depend on its input" in caplog.text


@pytest.mark.parametrize(
    ("source", "method"),
    [
        (zeroed, "dpzv"),
        (Recurrent, "dpzv"),
        (DETACHED, "dpzv"),
        (scripted, "vafl"),
        (scripted, "frozen"),
        (lambda i, o: spectral(i, o).eval(), "dpzv"),
        (lambda i, o: nn.utils.weight_norm(nn.Linear(i, o)), "split"),
    ],
)
def test_a_module_is_asked_only_for_what_its_method_needs(source, method, caplog):
    state = torch.get_rng_state()
    tried = encoder(source, method)
    assert torch.equal(torch.get_rng_state(), state)
    untried = EncoderSpec("c", source, None, seed=0).build(4)[0]
    assert all(map(torch.equal, tried.state_dict().values(), untried.state_dict().values()))
    assert all(weight.requires_grad for weight in tried.parameters())
    assert not caplog.records


def test_an_encoder_that_dpzv_cannot_train_leaves_the_server_no_such_choice(caplog):
    assert not any(weight.requires_grad for weight in encoder(scripted, None).parameters())
    assert "TorchScript" in caplog.text


@pytest.mark.parametrize("source", [SQUEEZING, IN_PLACE])
def test_one_row_gets_its_output_in_a_batch_and_no_input_is_changed(source):
    module, rows = build(source, 4, 3, "the encoder")[0], torch.randn(5, 4)
    kept = rows.clone()
    assert torch.allclose(module(rows[2:3]), module(rows)[2:3], atol=1e-6)
    assert torch.equal(rows, kept)
    assert list(module.state_dict()) == ["linear.weight", "linear.bias"]


@pytest.mark.slow
def test_untidy_modules_train_and_predict_as_tidy_ones_do(tmp_path):
    server, clients = make_frames(120)
    settings = {"method": "dpzv", "train.steps": 3, "head.steps": 5, "privacy.epsilon": np.inf}
    settings["privacy.insecure_noise_seed"] = 0
    doubling = around(lambda m, rows: m.linear(2 * rows))
    tidy = {"bank": around(lambda m, rows: m.linear(rows).log_softmax(1)), "telecom": doubling}
    untidy = {"bank": SQUEEZING, "telecom": IN_PLACE}
    untidy["server"] = around(lambda m, rows: m.linear(rows.mul_(2)).squeeze())
    first = {name: frame[:1] for name, frame in clients.items()}
    scores = []
    for name, modules in ("tidy", tidy | {"server": doubling}), ("untidy", untidy):
        out = tmp_path / name
        result = dpzv.train(server, clients, label="y", out=out, settings=settings, modules=modules)
        one = dpzv.predict(out, first, head="private", modules=modules)
        scores.append([one["probability_yes"][0], result["test"]["auc"]])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("modules", [{"bank": scripted}, {"server": Recurrent}])
def test_a_refused_module_costs_no_budget_and_check_refuses_it_too(modules, tmp_path):
    ledger = tmp_path / "budget.jsonl"
    privacy = {"ledger": ledger, "lifetime_epsilon": 1.0, "lifetime_delta": 1e-5}
    settings = {"method": "dpzv", "train.steps": 1, "head.steps": 1, "privacy": privacy}
    options = {"label": "y", "settings": settings, "modules": modules}
    with pytest.raises(InputError, match=r"TorchScript|vmap"):
        dpzv.check(*make_frames(60), **options)
    with pytest.raises(InputError, match=r"TorchScript|vmap"):
        dpzv.train(*make_frames(60), out=tmp_path / "run", **options)
    assert not ledger.exists() or len(ledger.read_text().splitlines()) <= 1
