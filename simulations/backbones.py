"""Compare methods on a config with frozen, pretrained backbones, over three seeds.

Each method's settings are read from backbones.json. With --tune, they are searched from there, on
validation rows: each knob in turn is moved a notch up, else down, and further for as long as the
private head gains. Files are read, and backbones run, only once.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from tune import MARGIN, no_refit

import dpzv
from dpzv.config import parse_settings
from dpzv.privacy import accounting
from dpzv.vertical import backbones, datasets
from dpzv.vertical.server import Server

FOUND = Path(__file__).with_suffix(".json")
SEEDS = (0, 1, 2)
NOTCHES = {
    "head.rate": [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0],
    "train.rate": [0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    "privacy.head_share": [0.05, 0.15, 0.3, 0.5, 0.7, 0.9],
    "privacy.clip": [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0],
    "train.epochs": [1, 2, 5, 10],
}


def once(function, key):
    results = {}

    def remembering(*arguments):
        if key(*arguments) not in results:
            results[key(*arguments)] = function(*arguments)
        return results[key(*arguments)]

    return remembering


def run(config, settings):
    fixed = {"network.transport": "memory", "train.evaluations": 0}
    with tempfile.TemporaryDirectory() as out:
        return dpzv.simulate(config, out, settings=fixed | settings)


def search(config, settings, best, knobs):
    def score(trial):
        with mock.patch("dpzv.vertical.result.fit_refit", no_refit):
            accuracy = run(config, settings | trial)["validation"]["accuracy"]
        print(f"  {trial}: {accuracy:.4f}", flush=True)
        return accuracy

    record = score(best)
    for knob in (knob for knob in knobs if knob in best):
        start, notches = best[knob], NOTCHES[knob]
        for values in [v for v in notches if v > start], [v for v in notches[::-1] if v < start]:
            for value in values:
                if (accuracy := score(best | {knob: value})) < record + MARGIN:
                    break
                best[knob], record = value, accuracy
            if best[knob] != start:
                break
    return best


def compare(config, settings, knobs):
    method, epsilon = settings["method"], settings["privacy.epsilon"]
    tuned = json.loads(FOUND.read_text())[config.stem][f"{epsilon:g}"][method]
    if knobs is not None:
        tuned = search(config, settings, tuned, knobs or NOTCHES)
    results = [run(config, tuned | settings | {"seed": seed}) for seed in SEEDS]
    cells = []
    for head in "test", "test_refit":
        scores = [100 * result[head]["accuracy"] for result in results]
        cells.append(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")
    print(
        f"{method}, ε = {epsilon:g}: private head {cells[0]}, refit {cells[1]}; {tuned}", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--tune", nargs="*", choices=NOTCHES, help="these knobs, or all")
    parser.add_argument("--methods", nargs="+", default=["dpzv", "vafl", "frozen"])
    parser.add_argument("--epsilons", nargs="+", type=float, default=[1.0, 8.0])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with ExitStack() as stack:
        given = {"model.cache_dir": stack.enter_context(tempfile.TemporaryDirectory())}
        given |= parse_settings(options.set)
        for module, name, key in (
            (backbones, "dataset_samples", lambda config, client: client),
            (backbones, "load_backbone", lambda settings, shape, device, role: role),
            (datasets, "open_labels", lambda config: None),
            (accounting, "epsilon", lambda *arguments: repr(arguments)),
        ):
            stack.enter_context(mock.patch.object(module, name, once(getattr(module, name), key)))
        stack.enter_context(mock.patch.object(Server, "_show"))
        for epsilon in options.epsilons:
            for method in options.methods:
                chosen = {"method": method, "privacy.epsilon": epsilon}
                compare(options.config, given | chosen, options.tune)
