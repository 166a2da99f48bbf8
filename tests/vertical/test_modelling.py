"""The split by date, row weights, the threshold and the server-alone model."""

import json

import numpy as np
import pandas as pd
import pytest
from harness import Rig, stored_tensors
from lending import PROTOCOLS, SEALED, tables, train
from sklearn import metrics

import dpzv
from dpzv.storage import read_tensors

ALL = {"server.drop": [], "server.weight": "w", "server.split_by": "day"}


def ids(run, result):
    """The IDs of the training, validation and test rows."""
    keys = json.loads((run / "server/rows.json").read_text())["keys"]
    ends = np.cumsum([result["rows"]["train"], result["rows"]["validation"]])
    return np.split(np.array([int(key[1:]) for key in keys]), ends)


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    run, (server, clients) = tmp_path_factory.mktemp("run"), tables(600, known=0.5)
    settings = SEALED | ALL | {"server.threshold": {"precision": 0.8}}
    result = train(run, server, clients, settings)
    parts = [server.set_index("id", drop=False).loc[part] for part in ids(run, result)]
    return run, result, server, clients, parts


def test_the_latest_rows_are_tested_and_neither_dates_nor_weights_are_features(reviewed):
    run, result, server, clients, parts = reviewed
    spans = [[f"{day:%Y-%m-%d}" for day in (part.day.min(), part.day.max())] for part in parts]
    assert list(result["split"]["periods"].values()) == spans
    assert spans[0][1] < spans[1][0] <= spans[1][1] < spans[2][0]
    assert any("split by date" in line for line in result["privacy"]["statement"])
    assert len(dpzv.predict(run, {"server": server[["id", "income", "region"]], **clients})) == 300


def test_the_figures_are_those_of_the_weighted_predictions(reviewed):
    run, result, _, clients, (_, validation, test) = reviewed
    for name, part in ("validation", validation), ("test", test):
        scores = dpzv.predict(run, {"server": part.reset_index(drop=True), **clients})
        counts = metrics.confusion_matrix(part.y, scores["prediction"], sample_weight=part.w)
        kinds = "true_negatives", "false_positives", "false_negatives", "true_positives"
        assert [result["decision"][name][kind] for kind in kinds] == counts.ravel().tolist()
        auc = metrics.roc_auc_score(part.y, scores["probability_yes"], sample_weight=part.w)
        assert result[f"{name}_refit"]["auc"] == pytest.approx(auc)
    assert result["decision"]["met"]
    assert result["decision"]["validation"]["precision"] >= 0.8
    assert all(0.2 < party["share"] < 0.5 for party in result["importance"].values())


def test_another_threshold_needs_no_new_run(reviewed):
    run, _, _, clients, (_, validation, _) = reviewed
    given = {"server": validation.reset_index(drop=True), **clients}
    scores = dpzv.predict(run, given, settings={"server.threshold": 0.01})
    assert (scores["prediction"] == "yes").equals(scores["probability_yes"] >= 0.01)
    scores = dpzv.predict(run, given, settings={"server.threshold": {"recall": 1.0}})
    assert set(scores["prediction"][validation.y.to_numpy() == "yes"]) == {"yes"}


def test_the_server_alone_has_all_its_earlier_rows_and_is_the_fallback(reviewed):
    run, result, server, _, (_, validation, test) = reviewed
    earlier = server[server.day < validation.day.min()]
    comparison, stored = (
        result["comparison"],
        read_tensors(run / "server/refit-rows.safetensors")[0],
    )
    assert comparison["server_alone_rows"] == len(earlier) > 1.8 * result["rows"]["train"]
    assert stored["train.weights"].sum() + stored["unmatched.weights"].sum() == earlier.w.sum()
    scores = dpzv.predict(run, {"server": test.reset_index(drop=True)}, missing="fallback")
    loss = metrics.log_loss(test.y, scores["probability_yes"], sample_weight=test.w)
    assert comparison["server_alone"]["log_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_no_model_sees_a_test_label_and_the_server_alone_sees_the_unmatched(tmp_path):
    """The test file has rows that the client lacks too."""
    server, clients = tables(260)
    bank, files = clients["bank"], {}

    def models(name, flipped):
        labels = server.y.where(
            ~server.index.isin(flipped), server.y.map({"yes": "no", "no": "yes"})
        )
        own = server.assign(y=labels, day="x")
        for party, frame in ("server", own[200:]), ("clients.bank", bank[200:230]):
            files[f"{party}.test_data"] = str(tmp_path / f"{name}-{party}.csv")
            frame.to_csv(files[f"{party}.test_data"], index=False)
        result = train(tmp_path / name, own[:200], {"bank": bank[:100]}, SEALED | files)
        assert result["comparison"]["server_alone_rows"] == 190
        names = "refit", "fallback-alone"
        return [stored_tensors(tmp_path / name / f"server/{n}.safetensors") for n in names]

    usual = models("usual", [])
    assert models("test", range(200, 260)) == usual
    joint, alone = models("unmatched", [150])
    assert (joint == usual[0], alone == usual[1]) == (True, False)


def test_weights_move_the_refit_head_as_far_as_they_should(tmp_path):
    """No column tells anything, so the best model gives the weighted share of the label."""
    server, clients = tables(400)
    server["y"], server["w"] = ["yes", "no"] * 200, [4e-3, 1e-3] * 200
    server.loc[:19, "w"] = 0
    train(tmp_path, server, clients, SEALED | ALL)
    given = {"server": server, **clients}
    for head, share in ("refit", 0.8), ("private", 0.5):
        scores = dpzv.predict(tmp_path, given, head=head)
        assert scores["probability_yes"].mean() == pytest.approx(share, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    "protocol", [*PROTOCOLS, pytest.param("encrypted", marks=pytest.mark.seal)]
)
def test_neighbours_in_what_only_the_refit_head_reads_look_alike_to_clients(tmp_path, protocol):
    """They differ in weights, the threshold, and labels, cells and dates of unmatched rows."""
    method = PROTOCOLS.get(protocol, SEALED | {"sealed.labels": "encrypted"})
    usual = method | ALL | {"privacy.insecure_noise_seed": 1}

    def seen(name, server, clients, settings):
        with Rig(tmp_path / name, usual | settings, (server, clients)) as rig:
            rig.talk().finish()
        # A ciphertext and the names of the run and its key are drawn anew each time.
        drawn = ("key", "targets", "request", "answer", "run")
        messages = [
            (
                client,
                message.kind,
                {key: value for key, value in message.fields.items() if key not in drawn},
                {k: t.shape if k in drawn else t.tolist() for k, t in message.tensors.items()},
            )
            for client, _, message in rig.transcript
        ]
        files = "server/head", "bank/encoder", "telecom/encoder"
        stored = [stored_tensors(tmp_path / name / f"{file}.safetensors") for file in files]
        return (
            messages,
            stored,
            json.loads((tmp_path / name / "bank/importance.json").read_text())["importance"],
        )

    server, clients = tables(200, known=0.75)
    other = server.assign(w=np.where(server.y == "yes", 50, 1))
    other.loc[150:, ["y", "income", "day"]] = ["yes", 7.0, pd.Timestamp("2001-01-01")]
    first = seen("first", server, clients, {})
    assert seen("second", other, clients, {"server.threshold": {"recall": 0.5}}) == first


def test_the_split_ignores_labels_and_leaves_features_uncovered():
    server, clients = tables(100)
    stated = {"range": [-5, 5]}
    settings = {"method": "dpzv", "model.init": "random", "server.use": ["income"]}
    settings |= {"server.columns.income": stated}
    for name in clients:
        settings[f"clients.{name}.columns"] = {"noise": stated, "signal": stated}

    def statement(more):
        return " ".join(
            dpzv.check(server, clients, label="y", settings=settings | more)["statement"]
        )

    assert "and its features" in statement({})
    assert "and its features" not in statement({"server.split_by": "day"})


def test_neighbouring_labels_give_the_same_split(tmp_path):
    server, clients = tables(100)
    orders = []
    for name, labels in ("first", server.y), ("second", server.y[::-1].tolist()):
        with Rig(
            tmp_path / name, ALL | {"method": "frozen"}, (server.assign(y=labels), clients)
        ) as rig:
            orders.append(rig.talk().server.aligned.keys)
            assert rig.server.spec.protects == "labels"
    assert orders[0] == orders[1]


@pytest.mark.parametrize("written", ["%d/%m/%Y", "%Y%m%d", "%b %d, %Y", "%Y-%m-%d %H:%M"])
def test_dates_as_people_write_them_give_the_same_split(tmp_path, written):
    server, clients = tables(100)
    with Rig(tmp_path, ALL, (server.assign(day=server.day.dt.strftime(written)), clients)) as rig:
        keys = rig.until(0, "offer").server.aligned.keys
    assert {int(key[1:]) for key in keys[80:]} == set(server.nlargest(20, "day")["id"])


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"w": [1, -2] * 30}, {}, r"column 'w' has '-2', but server\.weight needs a number"),
        ({"w": [1, None] * 30}, {}, r"column 'w' is empty.*Rows like it: 30"),
        ({"w": ["1", "heavy"] * 30}, {}, r"column 'w' has 'heavy'"),
        ({"w": [0] * 60}, {}, "have a weight above 0"),
        ({"day": ["2020-01-01", None] * 30}, {}, r"column 'day' is empty, but server\.split_by"),
        ({"day": ["2020-01-01"] * 60}, {}, "only 1 different date,"),
        ({}, {"server.split_by": "region"}, "needs a date such as"),
        ({}, {"server.split_by": "Y"}, r"server\.split_by and server\.label both name"),
        ({}, {"server.weight": "y"}, r"server\.weight and server\.label both name"),
        ({}, {"server.weight": "ww"}, "Did you mean 'w'"),
        ({"y": ["a", "b", "c"] * 20}, {"server.threshold": 0.2}, "this one has 3 classes"),
        ({}, {"server.threshold": 20}, r"server\.threshold"),
        ({}, {"server.threshold": {"recall": 0.5, "precision": 0.5}}, "state one of"),
        ({}, {"server.threshold.recall": 0.5, "data.validation_fraction": 0}, "validation rows"),
    ],
)
def test_bad_input_is_named_before_anything_is_spent(change, settings, message):
    server, clients = tables(60)
    with pytest.raises(dpzv.InputError, match=message):
        dpzv.check(server.assign(**change), clients, label="y", settings=SEALED | ALL | settings)


def test_a_target_that_cannot_be_met_gets_a_notice(tmp_path):
    server, clients = tables(100)
    server["y"] = np.where(server.day.rank() <= 20, "yes", "no")
    settings = ALL | {"method": "frozen", "server.threshold": {"recall": 0.8}}
    with Rig(tmp_path, settings, (server, clients)) as rig:
        result = rig.talk().finish()
    assert (result["decision"]["threshold"], result["decision"]["met"]) == (0.5, False)
    assert "no validation row has the class 'yes', so the threshold is 0.5" in result["notices"]


def test_a_resumed_run_refuses_other_weights(reviewed):
    run, _, server, clients, _ = reviewed
    settings = SEALED | ALL | {"server.threshold": {"precision": 0.8}}
    settings |= {"privacy.insecure_noise_seed": 1}
    with pytest.raises(dpzv.InputError, match="weights"):
        dpzv.train(
            server.assign(w=1),
            clients,
            label="y",
            out=run,
            epsilon=8,
            settings=settings,
            resume=True,
        )
