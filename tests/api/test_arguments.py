"""The API takes the types that Python users pass, and gives theirs back on request."""

import enum
import uuid
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import torch
from federations import make_frames
from torch import nn

import dpzv
from dpzv.api import arguments
from dpzv.config import build_config
from dpzv.vertical.caller_types import label_values, with_caller_types

QUICK = {"head.steps": 1, "privacy.epsilon": np.inf}
TREE = {"server": {"label": "y"}, "clients": {"c": {}}}


class Codec(enum.Enum):
    SMALL = "int8"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"train.batch_size": np.int64(16)}, {"train.batch_size": 16}),
        ({"train.rate": np.array(0.5)}, {"train.rate": 0.5}),
        ({"train.rate": Decimal("0.5")}, {"train.rate": 0.5}),
        ({"head.private": np.False_}, {"head.private": False}),
        ({np.str_("method"): np.str_("vafl")}, {"method": "vafl"}),
        ({"train.codec": Codec.SMALL}, {"train.codec": "int8"}),
        ({"device": torch.device("cpu")}, {"device": "cpu"}),
        ({"server.label_range": (-5, np.float32(5))}, {"server.label_range": [-5, 5]}),
        ({"server.label_range": np.array([-5, 5])}, {"server.label_range": [-5, 5]}),
        ({"server.classes": range(3)}, {"server.classes": ["0", "1", "2"]}),
        ({"server.classes": {10, 9}}, {"server.classes": ["9", "10"]}),
        ({"server.classes": np.float32([0.1, 0.2])}, {"server.classes": ["0.1", "0.2"]}),
        ({"server.classes": np.array([False, True])}, {"server.classes": [False, True]}),
        (
            {"server.class_weights": {0: 1, np.int8(1): 3}},
            {"server.class_weights": {"0": 1, "1": 3}},
        ),
        ({"server.class_weights": pd.Series({True: 2})}, {"server.class_weights": {"True": 2}}),
        ({"clients.c.use": pd.Index([0, 1])}, {"clients.c.use": ["0", "1"]}),
        ({"clients.c.drop": "age"}, {"clients.c.drop": ["age"]}),
        ({"clients.c.drop": [("a", 1)]}, {"clients.c.drop": ["a 1"]}),
        ({"clients.c.test_data": Path("t.csv")}, {"clients.c.test_data": "t.csv"}),
        (
            MappingProxyType(
                {"clients": {"c": MappingProxyType({"columns": {7: {"range": (0, 1)}}})}}
            ),
            {"clients.c.columns.7.range": [0, 1]},
        ),
        (
            {"server.columns": {"label": {"categories": pd.Categorical(["a", "b"])}}},
            {"server.columns.label.categories": ["a", "b"]},
        ),
    ],
)
def test_a_setting_gives_the_config_that_its_toml_form_does(given, written):
    assert repr(build_config(TREE, arguments.settings(given))) == repr(build_config(TREE, written))


@pytest.mark.parametrize(
    ("wrong", "shown"),
    [
        ({"clients": [pd.DataFrame()]}, 'clients={"bank": bank'),
        ({"clients": pd.DataFrame({"id": [1]})}, 'clients={"bank": bank'),
        ({"clients": {"bank": {"x": [1]}}}, r"clients\['bank'\] must be a DataFrame"),
        ({"server": 3}, "server must be a DataFrame"),
        ({"label": pd.Series([0, 1])}, "label must be the name of a column"),
        ({"label": ["y"]}, "label must be the name of a column"),
        ({"id": pd.Series([0, 1])}, "id must be the name of a column"),
        ({"id": {"bnak": "id"}}, "id: 'bnak' is not a party"),
        ({"epsilon": "1"}, "privacy.epsilon must be a valid number"),
        ({"out": None}, 'out="run"'),
        ({"settings": ["seed=1"]}, 'settings={"train.epochs": 5}'),
        ({"settings": {1: 2}}, "a key of settings must be text"),
        ({"settings": {"server.class_weights": [1, 3]}}, "{0: 1, 1: 3}"),
        ({"settings": {"server.class_weights": {1: 1, "1": 2}}}, "two keys that read '1'"),
        ({"settings": {"server.classes": range(10**12)}}, "more than 1,000,000 items"),
        ({"modules": nn.Linear(1, 1)}, 'modules={"bank": encoder'),
        ({"modules": {"bank": 3}}, r"modules\['bank'\] must be a torch.nn.Module"),
    ],
)
def test_a_wrong_argument_is_shown_the_right_form(wrong, shown, tmp_path):
    server, clients = make_frames(40)
    right = {"server": server, "clients": clients, "label": "y", "out": tmp_path / "run"}
    with pytest.raises(dpzv.InputError, match=shown):
        dpzv.train(**right | wrong)


def test_simulate_and_predict_show_the_right_form_too(tmp_path):
    with pytest.raises(dpzv.InputError, match=r'config="run\.toml"'):
        dpzv.simulate({"method": "dpzv"}, tmp_path)
    with pytest.raises(dpzv.InputError, match=r'tables={"bank": bank'):
        dpzv.predict(tmp_path, pd.DataFrame({"id": [1]}))


def test_columns_may_have_any_names_and_each_party_its_own_id():
    server, clients = make_frames(60)
    server.columns = [0, 1]
    clients["bank"].columns = pd.MultiIndex.from_product([["b"], range(5)])
    ids = {"server": np.int64(0), "bank": ("b", 0)}
    settings = QUICK | {"clients.bank.drop": [("b", 4)]}
    found = dpzv.check(server, MappingProxyType(clients), id=ids, label=1, settings=settings)
    assert sum(found["rows"].values()) == 60
    assert [column["name"] for column in found["parties"]["bank"]["columns"]] == [
        "b 1",
        "b 2",
        "b 3",
    ]


def test_predictions_merge_with_the_callers_table_and_compare_with_its_labels(tmp_path):
    server, clients = make_frames(200)
    months = pd.to_datetime(["2020-01-01", "2020-02-01"] * 100)
    for frame in server, *clients.values():
        frame["id"], frame["month"] = np.arange(200, dtype=np.int32) // 2, months
    server["y"] = np.where(server["y"] == "yes", "1", "0")  # text, though it reads as numbers
    dpzv.train(server, clients, id=["id", "month"], label="y", out=tmp_path, settings=QUICK)
    new = {"bank": clients["bank"][::-1].set_index("id"), "telecom": clients["telecom"][1:]}
    assert dpzv.predict(tmp_path, new)["id"][0] == "99"
    scores = dpzv.predict(tmp_path, new, keep_types=True)
    merged = server.merge(scores, on=["id", "month"])
    assert len(merged) == 199
    assert (merged["prediction"] == merged["y"]).mean() > 0.8
    assert scores["id"].dtype == np.int32
    assert scores.attrs["missing"] == {(0, months[0]): ["telecom"]}


def typed(ids, classes, source, stored=None, missing=()):
    scores = pd.DataFrame({"id": ids, "prediction": classes})
    scores.attrs["missing"] = dict.fromkeys(missing, "c")
    record = {"setup": {"task": {"classes": classes}}, "label_values": stored}
    config = build_config(TREE)
    return with_caller_types(scores, {"id": list(missing)}, config, {"c": source}, record)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (pd.Series([0, 1, None], dtype="Int8"), ["0", "1"]),
        (pd.Series([0.5, 1.0, np.nan]), ["0.5", "1"]),
        (pd.Series([False, True]), ["false", "true"]),
        (pd.Series(["False", "True"]), ["False", "True"]),
        (pd.Series(["1.0", "2.0"]), ["1", "2"]),
        (pd.Series(["no.", "yes."]), ["no", "yes"]),
        (pd.Series([3, 4], dtype="category"), ["3", "4"]),
        (pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01"])), ["2020-01-01", "2021-01-01"]),
    ],
)
@pytest.mark.parametrize("parquet", [False, True])
def test_classes_come_back_as_the_label_column_held_them(labels, classes, parquet, tmp_path):
    source = pd.DataFrame({"y": labels})
    if parquet:
        source.to_parquet(source := tmp_path / "labels.parquet")
    stored = label_values(build_config(TREE), {"server": source}, classes)
    found = typed(["a", "b"], classes, tmp_path / "new.csv", stored)["prediction"].tolist()
    assert repr(found) == repr(labels[:2].tolist())


@pytest.mark.parametrize(
    ("ids", "texts"),
    [
        ([7.0, 8.0], ["7", "8"]),
        (["7", " 8"], ["7", "8"]),
        ([2**63 + 1, 2**63 + 2], [str(2**63 + 1), str(2**63 + 2)]),
        ([uuid.UUID(int=1), uuid.UUID(int=2)], [str(uuid.UUID(int=1)), str(uuid.UUID(int=2))]),
    ],
)
def test_ids_come_back_as_the_callers_frame_holds_them(ids, texts):
    found = typed(texts[::-1], ["a", "b"], pd.DataFrame({"ID": ids}))["id"].tolist()
    assert repr(found) == repr(ids[::-1])


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["0", "-1"], [0, -1]),
        (["0.5", "1"], [0.5, 1.0]),
        (["false", "true"], [False, True]),
        (["007", "8"], ["007", "8"]),
    ],
)
def test_without_stored_types_the_text_decides(texts, values, tmp_path):
    (tmp_path / "new.csv").write_text("id\n")
    scores = typed(texts, texts, tmp_path / "new.csv", missing=texts[:1])
    assert repr(scores["id"].tolist()) == repr(scores["prediction"].tolist()) == repr(values)
    assert list(scores.attrs["missing"]) == values[:1]
