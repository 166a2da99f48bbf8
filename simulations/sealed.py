"""Sealed training on its defaults: accuracy, the whole command's time, and memory at scale.

The data comes from $DPZV_DATA. Beside each accuracy stand the server alone, the open protocol, and
boosted trees on the pooled columns without privacy.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from tables import ADULT, credit, pooled_auc

import dpzv
from dpzv.report.terminal import say, say_table
from dpzv.storage import read_checked_json

DATA = Path(os.environ["DPZV_DATA"])
CONFIGS = Path(__file__).parents[1] / "configs"
METHODS = {
    "encrypted": {"method": "sealed", "sealed.labels": "encrypted"},
    "randomised": {"method": "sealed", "sealed.labels": "randomised"},
    "open": {},
}


def dealt(table, server_has_columns):
    """The columns go in turn to two clients, or to the server and one client."""
    table = table.assign(id=range(len(table)))
    columns = [name for name in table if name not in ("id", "y")]
    first, second = (table[["id", *columns[start::2]]] for start in (0, 1))
    if server_has_columns:
        return first.assign(y=table["y"]), {"client1": second}
    return table[["id", "y"]], {"client1": first, "client2": second}


def adult(share_of_positives=None):
    table = pd.read_csv(DATA / "adult" / "adult.data", names=ADULT, skipinitialspace=True)
    if share_of_positives is None:
        return table
    negatives, positives = (rows for _, rows in table.groupby("y"))
    count = round(len(negatives) * share_of_positives / (1 - share_of_positives))
    return pd.concat([negatives, positives.sample(count, random_state=0)]).sort_index()


def titanic():
    table = pd.read_csv(DATA / "titanic" / "train.csv")
    return table.drop(columns="PassengerId").rename(columns={"Survived": "y"})


TABLES = {
    "adult": lambda: dealt(adult(), False),
    "adult-half": lambda: dealt(adult(), True),
    "adult-rare": lambda: dealt(adult(0.02), True),
    "credit": lambda: credit(DATA),
    "titanic": lambda: dealt(titanic(), False),
}
IMAGES = {"mnist": "mnist-sealed.toml", "mnist-wavelet": "mnist-wavelet-sealed.toml"}


def table_split(parties, seed, methods, epsilons):
    figures = {}
    for method in methods:
        for epsilon in epsilons:
            with tempfile.TemporaryDirectory() as out:
                settings = METHODS[method] | {"seed": seed}
                result = dpzv.train(
                    *parties, label="y", out=out, epsilon=epsilon, settings=settings
                )
                keys = read_checked_json(Path(out, "server", "rows.json"))["keys"]
            figures[f"{method}, ε = {epsilon:g}"] = heads(result, "auc")
    figures["server alone"] = [(result["comparison"]["server_alone"] or {"auc": 0.5})["auc"]]
    return figures | {"pooled trees": [pooled_auc(*parties, keys, result["rows"])]}


def image_split(config, seed, methods, epsilons):
    figures = {}
    for method in methods:
        for epsilon in epsilons:
            settings = {"seed": seed, "privacy.epsilon": epsilon, "network.transport": "memory"}
            with tempfile.TemporaryDirectory() as out:
                settings |= METHODS[method] or {"method": "dpzv", "model.embedding_dim": 4}
                result = dpzv.simulate(CONFIGS / config, out, settings=settings)
            figures[f"{method}, ε = {epsilon:g}"] = heads(result, "accuracy")
    return figures


def heads(result, metric):
    bits = result["parties"][min(result["parties"].keys() - {"server"})]["disclosed_bits_per_row"]
    return [result["test_refit"][metric], result["test"][metric], *([bits] if bits else [])]


def accuracy(arguments):
    for case in arguments.cases:
        one, data = (table_split, TABLES[case]()) if case in TABLES else (image_split, IMAGES[case])
        runs = [
            one(data, s, arguments.methods, arguments.epsilons) for s in range(arguments.splits)
        ]
        rows = []
        for name in runs[0]:
            means = np.mean([run[name] for run in runs], axis=0)
            cells = [f"{mean:.4f}" for mean in means[:2]] + [f"{bits:g}" for bits in means[2:]]
            rows.append([name, *cells, "", ""][:4])
        say_table([f"{case}, {len(runs)} splits", "refit head", "private head", "bits a row"], rows)


def command(folder, parties, method, suffix):
    """The wall seconds of `dpzv simulate`, and its result."""
    server, clients = parties
    for name, frame in {"server": server, **clients}.items():
        if not (path := Path(folder, name + suffix)).exists():
            frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    tree = {
        "server": {"data": f"server{suffix}", "label": "y"},
        "clients": {name: {"data": name + suffix} for name in clients},
    }
    Path(folder, "run.toml").write_text(tomli_w.dumps(tree))
    out = tempfile.mkdtemp(dir=folder)
    line = [sys.executable, "-m", "dpzv", "simulate", Path(folder, "run.toml"), "--out", out]
    line += [f"--set={key}={value}" for key, value in METHODS[method].items()]
    started = time.monotonic()
    subprocess.run(line, check=True, capture_output=True, timeout=3600)
    return time.monotonic() - started, json.loads(Path(out, "result.json").read_text())


def seconds(arguments):
    parties, times = TABLES["adult"](), {method: [] for method in METHODS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(arguments.splits):
            for method, its in times.items():
                its.append(command(folder, parties, method, ".csv")[0])
    medians = {method: statistics.median(its) for method, its in times.items()}
    rows = ([m, f"{s:.1f}", f"{s / medians['open']:.2f}"] for m, s in medians.items())
    say_table(["dpzv simulate on Adult", "median seconds", "against open"], rows)


def memory(arguments):
    """One client with 100 numeric columns, of which ten decide the label."""
    random, ids = np.random.default_rng(0), np.arange(arguments.rows)
    values = random.standard_normal((len(ids), 100), np.float32).round(3)
    labels = values[:, :10].sum(1) + random.logistic(size=len(ids)) > 0
    client = pd.DataFrame(values).add_prefix("x").assign(id=ids)
    parties = pd.DataFrame({"id": ids, "y": labels}), {"client1": client}
    with tempfile.TemporaryDirectory() as folder:
        for method in (name for name in arguments.methods if name != "open"):
            took, result = command(folder, parties, method, ".csv")
            peaks = {name: party["peak_memory_bytes"] for name, party in result["parties"].items()}
            shown = ", ".join(f"{name} {peak / 1e9:.2f} GB" for name, peak in peaks.items())
            say(f"{method}: {took:.0f} s, AUC {result['test_refit']['auc']:.3f}, {shown}")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (accuracy, seconds, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--cases", nargs="+", choices=[*TABLES, *IMAGES], default=list(TABLES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epsilons", nargs="+", type=float, default=[1.0, 0.25])
    parser.add_argument("--splits", type=int, default=5, help="or repeats, for seconds")
    parser.add_argument("--rows", type=int, default=1_000_000, help="for memory")
    given = parser.parse_args()
    logging.getLogger("dpzv").setLevel(logging.ERROR)
    measures[given.measure](given)
