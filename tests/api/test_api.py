import logging

import numpy as np
import pandas as pd
import pytest
from federations import make_frames
from sklearn.metrics import roc_auc_score
from torch import nn

import dpzv
from dpzv.storage import read_checked_json

QUICK = {"head.steps": 60}


def train(out, server, clients, settings=None, **options):
    settings = QUICK | (settings or {})
    return dpzv.train(server, clients, label="y", out=out, epsilon=8, settings=settings, **options)


def held_out_ids(run, result):
    keys = read_checked_json(run / "server" / "rows.json")["keys"]
    return [key[1:] for key in keys[-result["rows"]["test"] :]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The server has a feature of its own, and each party lacks some of the others' rows."""
    server, clients = make_frames(900)
    server["x0"] = clients["bank"].pop("x1")
    server.loc[:9, "y"] = None
    clients["bank"]["city"] = np.resize(["Oslo", "Lima", "Pune"], 900)
    clients = {"bank": clients["bank"][:-50], "telecom": clients["telecom"].sample(frac=1)}
    run = tmp_path_factory.mktemp("api") / "run"
    return run, train(run, server, clients), {"server": server, **clients}


@pytest.mark.slow
def test_rows_are_joined_by_id_and_losses_are_counted(trained):
    _, result, _ = trained
    lost = {name: party["rows_lost"] for name, party in result["parties"].items()}
    assert lost == {"server": 60, "bank": 10, "telecom": 60}
    assert result["rows"] == {"train": 588, "validation": 84, "test": 168, "unlabelled": 10}
    assert result["method"] == "frozen"
    assert "cannot help" in result["method_reason"]
    assert "treated as public" in result["privacy"]["statement"][-1]


def test_the_report_says_whether_collaborating_was_worth_it(trained):
    _, result, _ = trained
    alone, guess = result["comparison"]["server_alone"], result["comparison"]["guess"]
    assert guess["auc"] == 0.5 < 0.7 < alone["auc"] < 0.95 < result["test_refit"]["auc"]
    assert 0 < alone["low"] < alone["gain"] < alone["high"]
    assert alone["gain"] == pytest.approx(result["test_refit"]["auc"] - alone["auc"])
    assert sum(row["rows"] for row in result["calibration"]["refit"]) == 168


@pytest.mark.parametrize(("head", "part"), [("refit", "test_refit"), ("private", "test")])
def test_predictions_reproduce_the_reported_test_score(trained, head, part, caplog):
    run, result, tables = trained
    reordered = {name: frame[frame.columns[::-1]] for name, frame in tables.items()}
    scores = dpzv.predict(run, reordered, head=head).set_index("id")
    ids = held_out_ids(run, result)
    truth = tables["server"].set_index("id").loc[ids, "y"] == "yes"
    assert roc_auc_score(truth, scores.loc[ids, "probability_yes"]) == pytest.approx(
        result[part]["auc"]
    )
    assert list(scores) == ["prediction", "probability_no", "probability_yes"]
    assert scores.attrs["missing"] == {f"c{row:05}": ["bank"] for row in range(850, 900)}
    assert "50 rows are not scored, as party 'bank' lacks them: 'c00850'" in caplog.text
    assert ("must not reach a client" in caplog.text) == (head == "refit")


def test_one_new_row_with_an_unseen_category_is_scored(trained):
    run, _, tables = trained
    new = {name: frame[frame["id"] == "c00020"] for name, frame in tables.items()}
    new["bank"] = new["bank"].assign(city="Atlantis", x2=None, extra=1)
    assert dpzv.predict(run, new)[["probability_no", "probability_yes"]].sum(axis=1)[
        0
    ] == pytest.approx(1)
    with pytest.raises(dpzv.InputError, match=r"'bank'.*'x2'"):
        dpzv.predict(run, new | {"bank": new["bank"].drop(columns="x2")})
    del new["server"]
    with pytest.raises(dpzv.InputError, match="no new rows were given for party 'server'"):
        dpzv.predict(run, new)


@pytest.mark.slow
def test_row_order_changes_nothing(tmp_path):
    server, clients = make_frames()
    shuffled = {name: frame.sample(frac=1, random_state=1) for name, frame in clients.items()}
    settings = {"privacy.insecure_noise_seed": 0, "method": "dpzv", "train.epochs": 1}
    one = train(tmp_path / "a", server, clients, settings)
    other = train(tmp_path / "b", server[::-1], dict(reversed(shuffled.items())), settings)
    assert (one["test"], one["test_refit"]) == (other["test"], other["test_refit"])


@pytest.mark.slow
def test_regression_needs_a_public_range_and_clamps_labels_to_it(tmp_path):
    server, clients = make_frames(1500)
    server["y"] = 100 + 10 * clients["bank"]["x1"]
    with pytest.raises(dpzv.InputError, match="label_range"):
        train(tmp_path, server, clients)
    server.loc[0, "y"] = 1e12
    result = train(tmp_path, server, clients, {"server.label_range": [60, 140], "head.steps": 200})
    assert min(result["test"]["r2"], result["test_refit"]["r2"]) > 0.85
    assert result["comparison"]["guess"]["gain"] > 5
    scores = dpzv.predict(tmp_path, clients)
    assert list(scores) == ["id", "prediction"]
    assert scores["prediction"].between(60, 140).all()


@pytest.mark.slow
def test_class_weights_shift_predictions_among_three_classes(tmp_path):
    server, clients = make_frames()
    noisy = clients["bank"]["x1"] + np.random.default_rng(0).normal(size=600)
    server["y"] = pd.cut(noisy, [-99, -1, 1, 99], labels=["low", "mid", "high"]).astype(str)
    shares = []
    for weight in 1.0, 8.0:
        settings = {"server.class_weights.high": weight, "server.classes": ["low", "mid", "high"]}
        assert train(tmp_path / str(weight), server, clients, settings)["test"]["accuracy"] > 0.4
        scores = (
            dpzv.predict(tmp_path / str(weight), clients, head=h) for h in ("private", "refit")
        )
        shares.append([(frame["prediction"] == "high").mean() for frame in scores])
    assert all(weighted > plain + 0.05 for plain, weighted in zip(*shares, strict=True))


def test_separate_test_files_may_reuse_ids(tmp_path):
    settings = {}
    server, clients = make_frames(200, seed=1)
    for name, frame in {"server": server, **clients}.items():
        frame.to_parquet(tmp_path / f"{name}.parquet")
        section = "server" if name == "server" else f"clients.{name}"
        settings[f"{section}.test_data"] = tmp_path / f"{name}.parquet"
    result = train(tmp_path / "run", *make_frames(), settings)
    assert (result["rows"]["train"], result["rows"]["test"]) == (540, 200)
    assert result["test_refit"]["auc"] > 0.95


@pytest.mark.slow
def test_users_modules_train_and_predict(tmp_path):
    server, clients = make_frames()
    modules = {
        "bank": nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)),
        "server": lambda inputs, outputs: nn.Sequential(
            nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs)
        ),
    }
    before = modules["bank"][0].weight.clone()
    result = train(tmp_path, server, clients, {"method": "dpzv"}, modules=modules)
    assert result["parties"]["bank"]["width"] == 3
    assert result["test"]["auc"] > 0.85
    assert modules["bank"][0].weight.equal(before)
    assert len(dpzv.predict(tmp_path, clients, head="private", modules=modules)) == 600
    with pytest.raises(dpzv.InputError, match="module given in Python"):
        dpzv.predict(tmp_path, clients)


@pytest.mark.slow
def test_a_factory_beside_the_config_is_found(federation, tmp_path):
    factory = (
        "from torch import nn\ndef make(inputs, outputs):\n    return nn.Linear(inputs, outputs)\n"
    )
    federation.with_name("mine.py").write_text(factory)
    named = 'model = { encoder = "mine:make", head = "mine:make",'
    federation.write_text(federation.read_text().replace("model = {", named))
    dpzv.simulate(federation, tmp_path / "run", settings={"network.transport": "memory"})
    assert len(dpzv.predict(tmp_path / "run", make_frames()[1], head="private")) == 600


@pytest.mark.parametrize(
    ("spell", "shown"), [("{}.0", ["'1001'", "'1001.0'"]), ("x-{}", ["'1000'", "'x-1000'"])]
)
def test_ids_that_do_not_match_are_shown_from_both_sides(spell, shown):
    server, clients = make_frames()
    for frame in server, clients["telecom"]:
        frame["id"] = [str(n) for n in range(1000, 1600)]
    clients["bank"]["id"] = [spell.format(n) for n in range(1000, 1600)]
    with pytest.raises(dpzv.InputError, match="only 0 IDs in common") as caught:
        dpzv.check(server, clients, label="y")
    assert all(example in str(caught.value) for example in shown)


def test_a_small_overlap_is_a_warning(caplog):
    server, clients = make_frames()
    clients["bank"].loc[40:, "id"] += "x"
    with caplog.at_level(logging.WARNING):
        assert sum(dpzv.check(server, clients, label="y")["rows"].values()) == 40
    assert "Only 40 of the server's 600 IDs" in caplog.text


def test_runs_share_a_lifetime_budget_and_check_spends_none(tmp_path):
    lifetime = {"ledger": tmp_path / "budget", "lifetime_epsilon": 12.0, "lifetime_delta": 1e-4}
    settings = {"privacy": lifetime}
    dpzv.check(*make_frames(), label="y", epsilon=8, settings=settings)
    train(tmp_path / "a", *make_frames(), settings)
    for refused, why in ({}, "lifetime budget"), ({"privacy.epsilon": np.inf}, "not private"):
        with pytest.raises(dpzv.InputError, match=why):
            train(tmp_path / "b", *make_frames(), settings | refused)
        assert not (tmp_path / "b").exists()
