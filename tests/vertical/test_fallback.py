"""Rows that a client lacks, and explanations of scores."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from lending import PROTOCOLS, SEALED, log_odds, tables, train
from release import baseline
from sklearn.metrics import recall_score, roc_auc_score
from threads import Threads, finish

import dpzv
from dpzv import storage
from dpzv.cli import app
from dpzv.runs.directory import PartyFiles, stored_config
from dpzv.vertical import refitting
from dpzv.vertical.explanation import read_column_importance
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.prediction import FinishedServer

SERVER, CLIENTS = tables(400, seed=1)
NEW = {"server": SERVER[["id", "income", "region"]], **CLIENTS}
# The bank lacks rows 0 to 199, and telecom every second one.
PATCHY = NEW | {"bank": NEW["bank"][200:], "telecom": NEW["telecom"][1::2]}
LACKERS = ["bank telecom", "bank"] * 100 + ["telecom", ""] * 100


@pytest.fixture(scope="module", params=PROTOCOLS)
def run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param) / "run"
    settings = PROTOCOLS[request.param] | {"server.threshold": {"recall": 0.9}}
    train(out, *tables(600, known=0.8), settings | {"data.validation_fraction": 0.25})
    return out


def forbid_fitting(monkeypatch):
    monkeypatch.setattr(refitting, "fit_refit", lambda *_: pytest.fail("a model was fitted"))


@pytest.mark.slow
def test_every_row_is_scored_and_those_that_all_have_as_before(run):
    scores = dpzv.predict(run, PATCHY, missing="fallback")
    assert scores["missing_at"].tolist() == LACKERS
    assert scores.attrs["missing"] == {}
    whole = scores[scores["missing_at"] == ""].drop(columns="missing_at").reset_index(drop=True)
    pd.testing.assert_frame_equal(whole, dpzv.predict(run, PATCHY), atol=1e-6)


def test_a_fallback_uses_the_clients_that_remain_and_meets_the_target_itself(run):
    truth, aucs = SERVER["y"] == "yes", []
    for present in ("bank", "telecom"), ("bank",), ():
        scores = dpzv.predict(run, {p: NEW[p] for p in ("server", *present)}, missing="fallback")
        aucs.append(roc_auc_score(truth, scores["probability_yes"]))
        assert recall_score(truth, scores["prediction"] == "yes") > 0.78
        assert scores["probability_yes"].mean() == pytest.approx(truth.mean(), abs=0.06)
    assert aucs[0] > aucs[1] > aucs[2] > 0.75


@pytest.mark.slow
def test_a_fallback_is_fitted_once_and_the_same_wherever_it_is(run, tmp_path, monkeypatch):
    first = dpzv.predict(run, PATCHY, missing="fallback")
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("fallback-*"))

    def read_only(path, *_):
        raise dpzv.RunError(f"cannot write {path}")

    monkeypatch.setattr(storage, "write_tensors", read_only)
    pd.testing.assert_frame_equal(dpzv.predict(copy, PATCHY, missing="fallback"), first, atol=1e-4)
    forbid_fitting(monkeypatch)
    pd.testing.assert_frame_equal(dpzv.predict(run, PATCHY, missing="fallback"), first)


def test_a_row_that_the_server_lacks_stays_unscored(run):
    scores = dpzv.predict(run, PATCHY | {"server": NEW["server"][:399]}, missing="fallback")
    assert (len(scores), scores.attrs["missing"]) == (399, {"1399": ["server"]})


@pytest.mark.parametrize("option", [{"missing": "fallback"}, {"explain": True}])
def test_the_private_head_has_no_fallback_and_no_explanation(run, option):
    with pytest.raises(dpzv.InputError, match="needs the refit head"):
        dpzv.predict(run, NEW, head="private", **option)


def test_the_private_head_reads_nothing_that_was_fitted_on_true_labels(run, tmp_path):
    fitted = shutil.ignore_patterns("refit*", "fallback-*")
    scores = dpzv.predict(
        shutil.copytree(run, tmp_path / "run", ignore=fitted), NEW, head="private"
    )
    assert (scores["prediction"] == "yes").equals(scores["probability_yes"] > 0.5)


def test_contributions_add_up_to_the_logit(run):
    scores = dpzv.predict(run, PATCHY, missing="fallback", explain=True)
    parts = scores.filter(like="contribution_").rename(columns=lambda name: name[13:])
    assert list(parts) == ["server.income", "server.region", "bank", "telecom"]
    np.testing.assert_allclose(scores["baseline"] + parts.sum(axis=1), log_odds(scores), atol=1e-4)
    np.testing.assert_allclose(scores["logit"], log_odds(scores), atol=1e-6)
    assert (parts["bank"][:200] == 0).all()
    for _, one_models in parts["server.income"].groupby(scores["missing_at"]):
        assert one_models.corr(SERVER["income"]) > 0.85
    assert parts["server.region"].abs().mean() < parts["server.income"].abs().mean() / 3


def test_a_client_keeps_its_own_columns_importance(run):
    files = PartyFiles(run, "bank")
    files.read_record()
    found = read_column_importance(files)
    assert sum(column.share for column in found.columns) == pytest.approx(1)
    assert {column.name for column in found.columns} == {"noise", "signal"}
    if found.outputs == "logits":
        assert (found.columns[0].name, found.columns[0].share > 0.8) == ("signal", True)
    assert not any(b"signal" in path.read_bytes() for path in (run / "server").iterdir())


def test_the_commands_write_the_same_scores_alone_and_apart(run, tmp_path):
    """The bank has no row of the server's, and telecom has half."""
    files = {party: tmp_path / f"{party}.csv" for party in NEW}
    for party, frame in (PATCHY | {"bank": NEW["bank"].assign(id=range(400))}).items():
        frame.to_csv(files[party], index=False)
    more, local = ["--missing", "fallback", "--explain"], tmp_path / "local.csv"
    data = [f"--data={party}={file}" for party, file in files.items()]
    for _ in range(2):  # a file of scores may be replaced
        app(["predict", str(run), *data, f"--out={local}", *more], standalone_mode=False)
    parties = Threads(run / "config.resolved.toml", tmp_path, {"data.matching": "plain"})
    options = {party: ["--out", run, "--predict", file] for party, file in files.items()}
    options["server"] += ["--scores", tmp_path / "joint.csv", *more]
    finish(*(parties.command(party, *words) for party, words in options.items()))
    scores = pd.read_csv(tmp_path / "joint.csv")
    pd.testing.assert_frame_equal(scores, pd.read_csv(local), atol=1e-5)
    assert scores["missing_at"].tolist() == ["bank telecom", "bank"] * 200


@pytest.mark.slow
def test_one_model_serves_every_subset_of_many_clients(tmp_path, monkeypatch):
    names = "a", "b", "c", "d"
    train(tmp_path, *tables(400, clients=names), SEALED)
    server = FinishedServer(stored_config(tmp_path, None), tmp_path, "refit", InMemoryInputs())
    server.prepare()
    forbid_fitting(monkeypatch)
    own, clients = tables(1500, 1, names)
    aucs = []
    for count in range(5):
        given = {"server": own, **dict(itertools.islice(clients.items(), count))}
        scores = dpzv.predict(tmp_path, given, missing="fallback")["probability_yes"]
        aucs.append(roc_auc_score(own["y"] == "yes", scores))
    assert aucs == sorted(aucs)
    blank = refitting.blank_uploads(server.spec, 1)
    for present in itertools.combinations(names, 2):
        found = server.predict(torch.zeros(1, 3), {name: blank[name] for name in present})
        assert found.missing_at == [[name for name in names if name not in present]]


@pytest.mark.parametrize("task", ["classes", "regression"])
def test_a_server_without_columns_falls_back_to_the_usual_label(tmp_path, task):
    server, clients = tables(200)
    value = server["income"] + clients["bank"]["signal"] + 10
    regression = task == "regression"
    server = server[["id", "day", "w"]].assign(
        y=value if regression else np.digitize(value, [9, 11])
    )
    settings = {"server.label_range": [4, 16]} if regression else {}
    settings |= {"data.test_fraction": 0, "data.validation_fraction": 0}
    train(tmp_path, server, {"bank": clients["bank"][:150]}, SEALED | settings)
    given = {"server": server[["id"]], "bank": clients["bank"][1:]}
    scores = dpzv.predict(tmp_path, given, missing="fallback", explain=True)
    np.testing.assert_allclose(
        scores["baseline"] + scores["contribution_bank"], scores["logit"], atol=1e-4
    )
    if regression:
        assert scores["prediction"][0] == pytest.approx(value.mean(), abs=1e-4)
        np.testing.assert_allclose(scores["logit"].clip(4, 16), scores["prediction"], atol=1e-4)
    else:
        chances = scores.filter(like="probability_")
        np.testing.assert_allclose(chances.iloc[0], np.bincount(server["y"]) / 200, atol=1e-6)
        logits = np.log(chances)
        np.testing.assert_allclose(
            scores["logit"], logits.max(axis=1) - logits.mean(axis=1), atol=1e-5
        )


def test_without_the_servers_table_every_clients_row_is_scored_in_its_own_type(tmp_path):
    server, clients = tables(120)
    train(tmp_path, server[["id", "y", "day", "w"]], clients, SEALED)
    given = {"bank": clients["bank"][:3], "telecom": clients["telecom"][2:5]}
    scores = dpzv.predict(tmp_path, given, missing="fallback", keep_types=True)
    assert scores["id"].tolist() == [1000, 1001, 1002, 1003, 1004]
    assert scores["missing_at"].tolist() == ["telecom", "telecom", "", "bank", "bank"]


def test_a_run_of_the_first_release_falls_back_from_its_checkpoint_and_table(tmp_path):
    baseline.copy_tree(baseline.RECORDED / "stored", tmp_path, baseline.PLACEHOLDER, tmp_path)
    run, moved = tmp_path / "finished", tmp_path / "moved.csv"
    ledger = (run / "server/ledger.jsonl").read_bytes()
    given = {party: tmp_path / f"{party}.csv" for party in ("server", "bank")}
    given["server"] = (tmp_path / "server.csv").rename(moved)
    with pytest.raises(dpzv.InputError, match=r"server\.data, which costs no privacy"):
        dpzv.predict(run, given, missing="fallback")
    scores = dpzv.predict(run, given, missing="fallback", settings={"server.data": str(moved)})
    assert set(scores["missing_at"]) == {"telecom"}
    assert roc_auc_score(pd.read_csv(moved)["y"], scores["probability_yes"]) > 0.75
    assert (run / "server/ledger.jsonl").read_bytes() == ledger
    pd.testing.assert_frame_equal(dpzv.predict(run, given, missing="fallback"), scores)
