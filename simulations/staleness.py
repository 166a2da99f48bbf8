"""Convergence against staleness, beside centralised zeroth-order training, on MNIST.

There is no privacy, so that only the rate shows. Each client in turn runs as far ahead as the
bound allows, which is the worst order. The centralised run has the same four encoders at one
party, which perturbs them together along as many directions as the four clients use in all.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from dpzv.config import load_config
from dpzv.models.encoders import LinearEncoder
from dpzv.report.terminal import say_table
from dpzv.transport.memory import exchange
from dpzv.vertical.in_memory import open_parties
from dpzv.vertical.inputs import InMemoryInputs

CONFIG = Path(__file__).parents[1] / "configs" / "mnist.toml"
DIRECTIONS = 4
SETTINGS = {
    "privacy.epsilon": math.inf,
    "train": {"epochs": 5, "batch_size": 512, "direction_shape": "dense", "evaluations": 20},
}


class Strips(nn.Module):
    """The four clients' encoders as one module."""

    def __init__(self, inputs, width):
        super().__init__()
        self.parts = nn.ModuleList(LinearEncoder(inputs // 4, width // 4) for _ in range(4))

    def forward(self, inputs):
        pairs = zip(self.parts, inputs.chunk(4, 1), strict=True)
        return torch.cat([encoder(strip) for encoder, strip in pairs], 1)


def strip(inputs, width):
    """A user's module to dpzv, like `Strips`, so that both get the same start and rate."""
    return nn.Sequential(LinearEncoder(inputs, width))


def curve(settings, modules, seed):
    """The private head's validation loss and accuracy at each evaluation, and the staleness."""
    config = load_config(CONFIG, SETTINGS | settings | {"seed": seed})
    with tempfile.TemporaryDirectory() as out:
        supplied = InMemoryInputs(modules=modules)
        with open_parties(config, Path(out), supplied=supplied) as (server, clients):
            exchange(server, clients, server.traffic, greedy=True)
            staleness = server.finish().staleness
        rows = map(json.loads, Path(out, "server", "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == "evaluation"], staleness


def main(bounds, out):
    apart = dict.fromkeys(("client1", "client2", "client3", "client4"), strip)
    cases = {
        "centralised": (
            {"data.clients": 1, "model.embedding_dim": 16, "train.directions": 4 * DIRECTIONS},
            {"client1": Strips},
        )
    } | {
        f"max_staleness = {bound}": (
            {"train.max_staleness": bound, "train.directions": DIRECTIONS},
            apart,
        )
        for bound in bounds
    }
    figure, table = Figure(figsize=(6.5, 4), layout="constrained"), []
    axes = figure.subplots()
    for name, (settings, modules) in cases.items():
        points, staleness = curve(settings, modules, seed=0)
        losses = [point["validation"]["log_loss"] for point in points]
        style = {"color": "black", "linestyle": "--"} if name == "centralised" else {}
        axes.plot([point["step"] for point in points], losses, label=name, **style)
        accuracy = points[-1]["validation"]["accuracy"]
        middle = losses[len(losses) // 2 - 1]
        table.append(
            [
                name,
                f"{staleness.mean:.1f}",
                f"{middle:.3f}",
                f"{losses[-1]:.3f}",
                f"{accuracy:.1%}",
            ]
        )
    axes.set(xlabel="steps of the slowest client", ylabel="validation loss", yscale="log")
    axes.legend()
    figure.savefig(out, dpi=110)
    say_table(["run", "mean staleness", "loss halfway", "final loss", "final accuracy"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bounds", type=int, nargs="+", default=[0, 8, 32, 128])
    parser.add_argument("--out", type=Path, default=Path("staleness.png"))
    arguments = parser.parse_args()
    main(arguments.bounds, arguments.out)
