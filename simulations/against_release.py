"""Bytes, accuracy and time on configs/mnist.toml, here and in a checkout of the release 9ee87c9.

Run it on a quiet machine. The two take turns, so that each ratio is of runs made in one sitting.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from dpzv.report.terminal import say_table

HERE = Path(__file__).parents[1]
CONFIG = HERE / "configs" / "mnist.toml"
SEEDS = range(3)
SHORT_RUN = "train.epochs=2", "train.directions=80"  # the cheapest found that reaches 85%
# The first two tables of `dpzv bench speed`, without the time that the others take.
OVERHEADS = """\
import json, pathlib, sys, tempfile, tomllib
from dpzv.benchmarks import speed
from dpzv.benchmarks.runner import BenchRunner
from dpzv.config import build_config
with tempfile.TemporaryDirectory(dir=sys.argv[2]) as out:
    config = build_config(tomllib.loads(pathlib.Path(sys.argv[1]).read_text()))
    bench = BenchRunner(config, pathlib.Path(out), lambda text: None)
    print(json.dumps([speed._overhead(bench, 3).rows[0], speed._exchanges(bench, 3).rows[0]]))
"""


def python(checkout, *words):
    """What it printed. Each party of a run chooses its own number of threads."""
    kept = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    command, environment = [sys.executable, "-P", *words], kept | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def simulate(checkout, scratch, *settings):
    """The result, with the seconds of the whole command and the bytes both ways."""
    print(checkout, *settings, file=sys.stderr, flush=True)
    flags = [word for setting in settings for word in ("--set", setting)]
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        started = time.monotonic()
        python(checkout, "-m", "dpzv", "simulate", CONFIG, "--out", out, *flags)
        seconds, result = (
            time.monotonic() - started,
            json.loads(Path(out, "result.json").read_text()),
        )
    server = result["parties"]["server"]
    return result | {"seconds": seconds, "bytes": server["bytes_sent"] + server["bytes_received"]}


def audit_seconds(checkout, scratch):
    """By the clock, and on all cores."""
    print(checkout, "audit", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        before = os.times()
        python(checkout, "-m", "dpzv", "audit", CONFIG, "--out", out)
        _, _, user, system, clock = (b - a for a, b in zip(before, os.times(), strict=True))
    return {"clock": clock, "cores": user + system}


def accuracy(results, key):
    return fmean(result[key]["accuracy"] for result in results)


def compare(release, scratch):
    then, now = [], []
    for seed in SEEDS:
        then.append(simulate(release, scratch, f"seed={seed}"))
        now.append(simulate(HERE, scratch, f"seed={seed}"))
    quick = "network.transport=memory"
    vafl = simulate(HERE, scratch, quick, "method=vafl")["bytes"]
    short = [simulate(HERE, scratch, quick, f"seed={seed}", *SHORT_RUN) for seed in SEEDS]
    (_, loop, overhead), (ours, bare, exchanges) = json.loads(
        python(HERE, "-c", OVERHEADS, CONFIG, scratch)
    )

    audits = [audit_seconds(release, scratch)], [audit_seconds(HERE, scratch)]

    def row(name, figure, target):
        return [name, figure(then), figure(now), target]

    def time_row(name, key, target, both=(then, now)):
        before, after = (median(result[key] for result in results) for results in both)
        return [name, f"{before:.1f} s", f"{after:.1f} s, {after / before:.2f}×", target]

    def traffic(results):
        return f"{results[0]['bytes'] / 1e6:.1f} MB, {results[0]['bytes'] / vafl:.2f}×"

    reached = f"{short[0]['bytes'] / 1e6:.1f} MB for {accuracy(short, 'validation'):.1%}"
    return [
        row("Private head", lambda results: f"{accuracy(results, 'test'):.2%}", "87%"),
        row("Refit head", lambda results: f"{accuracy(results, 'test_refit'):.2%}", "93%"),
        row(f"Bytes both ways, against vafl's {vafl / 1e6:.1f} MB", traffic, "0.8×"),
        ["Bytes to 85% on the validation rows", "", reached, "6 MB"],
        time_row("train_seconds", "train_seconds", "0.5×"),
        time_row("The whole command", "seconds", "0.6×"),
        ["Five processes against one loop", "", f"{overhead:.2f}× of {loop:.1f} s", "1.25×"],
        [
            "Exchanges against a bare stream",
            "",
            f"{ours:.0f} / {bare:.0f}, {exchanges:.2f}×",
            "0.3×",
        ],
        time_row("The audit", "clock", "0.35×", audits),
        time_row("The audit's CPU time", "cores", "", audits),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of 9ee87c9")
    with tempfile.TemporaryDirectory() as folder:
        rows = compare(parser.parse_args().release.absolute(), folder)
    say_table(["Measure", "9ee87c9", "This checkout", "Target"], rows)
