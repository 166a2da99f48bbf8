"""Accuracy on real tables, on defaults alone at ε = 1, as the mean of several splits.

The data comes from $DPZV_DATA. Beside each run stand the server alone, `frozen` at the same width
and start, and boosted trees on the pooled columns without privacy.
"""

import argparse
import logging
import os
import statistics
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import dpzv
from dpzv.config import parse_settings
from dpzv.data.dataset import key_id
from dpzv.report.terminal import say_table
from dpzv.storage import read_checked_json

ADULT = ["age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"]
ADULT += ["relationship", "race", "sex", "capital-gain", "capital-loss", "hours", "country", "y"]


def halves(table):
    """The server has the labels alone, and two clients half of the other columns each."""
    columns = [name for name in table if name not in ("id", "y")]
    middle = len(columns) // 2
    parts = {"client1": columns[:middle], "client2": columns[middle:]}
    return table[["id", "y"]], {name: table[["id", *part]] for name, part in parts.items()}


def adult(root):
    table = pd.read_csv(root / "adult" / "adult.data", names=ADULT, skipinitialspace=True)
    return halves(table.assign(id=range(len(table))))


def credit(root):
    guest, host = (pd.read_csv(root / "credit" / f"{name}.csv.gz") for name in ("guest", "host"))
    return guest, {"host": host.sample(frac=1, random_state=0)}


def titanic(root):
    table = pd.read_csv(root / "titanic" / "train.csv")
    return halves(table.rename(columns={"PassengerId": "id", "Survived": "y"}))


CASES = {
    "adult": (adult, {}),
    "adult-width-4": (adult, {"method": "dpzv", "model.embedding_dim": 4}),
    "credit": (credit, {}),
    "titanic": (titanic, {}),
}


def pooled_auc(server, clients, keys, rows):
    table = server
    for name, frame in clients.items():
        table = table.merge(frame, on="id", suffixes=("", name))
    table = table.set_index(table["id"].astype(str)).loc[map(key_id, keys)].drop(columns="id")
    labels, words = table.pop("y"), table.select_dtypes(exclude="number").columns
    table = table.astype(dict.fromkeys(words, "category"))
    table = table.drop(columns=[name for name in words if table[name].nunique() > 100])
    train, test = slice(rows["train"]), slice(-rows["test"], None)
    model = HistGradientBoostingClassifier(early_stopping=True, random_state=0)
    model.fit(table.iloc[train], labels.iloc[train])
    return roc_auc_score(labels.iloc[test], model.predict_proba(table.iloc[test])[:, 1])


def one_split(server, clients, settings, part, controls):
    with tempfile.TemporaryDirectory() as folder:
        result = dpzv.train(server, clients, label="y", out=f"{folder}/run", settings=settings)
        figures = {"refit": result[f"{part}_refit"]["auc"], "private": result[part]["auc"]}
        if controls:
            control = result
            if result["method"] != "frozen":
                frozen = settings | {"method": "frozen"}
                control = dpzv.train(server, clients, label="y", out=f"{folder}/f", settings=frozen)
            keys = read_checked_json(Path(folder, "run", "server", "rows.json"))["keys"]
            figures |= {
                "frozen, refit": control["test_refit"]["auc"],
                "frozen, private": control["test"]["auc"],
                "server alone": (result["comparison"]["server_alone"] or {"auc": 0.5})["auc"],
                "pooled trees": pooled_auc(server, clients, keys, result["rows"]),
            }
    return result["method"], figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--validation", action="store_true", help="for tuning: no test rows")
    arguments = parser.parse_args()
    logging.getLogger("dpzv").setLevel(logging.ERROR)
    part, table = "validation" if arguments.validation else "test", []
    for case in arguments.cases:
        read, settings = CASES[case]
        parties = read(Path(os.environ["DPZV_DATA"]))
        settings = settings | parse_settings(arguments.set)
        runs = [
            one_split(*parties, settings | {"seed": seed}, part, not arguments.validation)
            for seed in range(arguments.splits)
        ]
        names = list(runs[0][1])
        means = (statistics.mean(figures[name] for _, figures in runs) for name in names)
        table.append([case, runs[0][0], *(f"{mean:.4f}" for mean in means)])
    say_table([f"AUC on {part} rows", "method", *names], table, left=2)
