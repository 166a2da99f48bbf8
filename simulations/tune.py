"""Tune each method's defaults on MNIST's validation rows, with the same search for all.

Every knob in turn is moved one notch up, else down, and further for as long as the private head
gains. The printed `Defaults` go into the method's module. Test rows are never looked at.
"""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch

import dpzv
from dpzv.config.methods import OPEN_METHODS
from dpzv.data.images import grey
from dpzv.models.refit import Member, Refit
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Tuning

CONFIG = Path(__file__).parents[1] / "configs" / "mnist.toml"
REGIMES = {"weak": 1.0, "strong": 8.0}
NOTCHES = {
    "head_rate": [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0],
    "rate": [0.01, 0.03, 0.1, 0.3, 0.5, 1.0, 2.0, 4.0],
    "start_gain": [0.05, 0.2, 0.5, 1.0, 2.0, 4.0],
    "head_share": [0.05, 0.15, 0.3, 0.5, 0.7, 0.9],
    "clip": [0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    # The upper ends keep every run within about a minute on two cores.
    "epochs": [1, 2, 5, 10, 20],
    "directions": [16, 32, 64, 128],
    "shifts": [16, 32, 64],
    "head_steps": [200, 400, 800, 1600, 3200],
}
MARGIN = 0.002  # smaller gains are the noise between runs


def no_refit(inputs, targets, task, own_columns, seed, weights, trees):
    """The search scores the private head only, so the refit head would be wasted time."""
    width = inputs.shape[1]
    members = [Member(1, [width, task.outputs])]
    return Refit(torch.zeros(width), torch.ones(width), members, torch.ones(1)), None


def score(name, defaults, epsilon):
    settings = {"method": name, "privacy.epsilon": epsilon, "train.evaluations": 0}
    settings |= {"network.transport": "memory", "device": "cpu"}
    tuning = Tuning(defaults, defaults)
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(method_class(name), "tuning", tuning),
        mock.patch("dpzv.vertical.result.fit_refit", no_refit),
    ):
        return dpzv.simulate(CONFIG, out, settings=settings)["validation"]["accuracy"]


def knobs(name, defaults):
    """Those that have an effect on this method."""
    idle = {"directions"} if defaults.directions == 1 or defaults.shifts else set()
    if not defaults.shifts:
        idle.add("shifts")
    if method_class(name).randomises_labels:
        idle |= {"head_share", "clip"}
    if not defaults.epochs:
        idle |= {"rate", "head_share", "clip", "epochs"}
    return [knob for knob in NOTCHES if knob not in idle]


def search(name, regime):
    epsilon, best = REGIMES[regime], getattr(method_class(name).tuning, regime)
    record = score(name, best, epsilon)
    print(f"{name} {regime} starts at {record:.4f}", flush=True)
    for knob in knobs(name, best):
        start = getattr(best, knob)
        higher = [value for value in NOTCHES[knob] if value > start]
        lower = [value for value in reversed(NOTCHES[knob]) if value < start]
        for values in higher, lower:
            for value in values:
                trial = dataclasses.replace(best, **{knob: value})
                accuracy = score(name, trial, epsilon)
                print(f"  {knob} = {value}: {accuracy:.4f}", flush=True)
                if accuracy < record + MARGIN:
                    break
                best, record = trial, accuracy
            if getattr(best, knob) != start:
                break
    print(f"{name} {regime}={best}  # {record:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=OPEN_METHODS, default=list(OPEN_METHODS))
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    arguments = parser.parse_args()
    with mock.patch.object(grey, "read_pixels", functools.cache(grey.read_pixels)):
        for method in arguments.methods:
            for regime in arguments.regimes:
                search(method, regime)
