"""Audit sealed training on real tables, on its defaults at ε = 1. The data comes from $DPZV_DATA.

It prints the gain in R² on each client's columns, as the mean of several splits. With --bounds it
prints the lower bounds on ε instead, for the sound mechanism and for each fault.
"""

import argparse
import logging
import tempfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import tomli_w
from audit_faults import SEALED_FAULTS
from sealed import TABLES

from dpzv.audits.vertical import audit_vertical
from dpzv.report.terminal import say, say_table


def write_config(folder, server, clients):
    for name, table in {"server": server, **clients}.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    config = {
        "method": "sealed",
        "server": {"data": "server.csv", "label": "y"},
        "clients": {name: {"data": f"{name}.csv"} for name in clients},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    return folder / "run.toml"


def audit(config, settings):
    with tempfile.TemporaryDirectory() as out:
        return audit_vertical(config, settings, Path(out))


def summary(gains):
    column = Counter(gain.worst_column for gain in gains).most_common(1)[0][0]
    means = fmean(gain.mean for gain in gains), fmean(gain.worst for gain in gains)
    return [f"{means[0]:.3f}", f"{means[1]:.3f} ({column})"]


def show_gains(config, splits):
    rows = []
    for labels in SEALED_FAULTS:
        attacks = defaultdict(list)
        for seed in range(splits):
            settings = {"sealed.labels": labels, "seed": seed, "audit.parts": "features"}
            found = audit(config, settings).disclosure
            for each in found.attacks:
                attacks[each.client, each.known].append(each)
        for (client, known), its in sorted(attacks.items()):
            sealed, opened = summary([a.sealed for a in its]), summary([a.open for a in its])
            rows.append([labels, client, str(found.bits_per_row), str(known), *sealed, *opened])
    header = ["labels", "client", "bits", "known rows", "mean gain", "worst column"]
    say_table([*header, f"open ({found.open_method}): mean", "worst column"], rows, 2)


def show_bounds(config):
    rows = []
    for labels, faults in SEALED_FAULTS.items():
        for name, fault in ({"none": nullcontext()} | faults).items():
            with fault:
                found = audit(config, {"sealed.labels": labels, "audit.parts": "bound"})
            rows += [
                [labels, name, part, f"{bound.correct} of {bound.guesses}", f"{bound.epsilon:.2f}"]
                for part, bound in found.bounds.items()
            ]
    say_table(["labels", "fault", "part", "right", "ε ≥"], rows, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["adult-half", "credit", "adult"])
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--bounds", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for case in arguments.cases:
        say(case)
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(Path(folder), *TABLES[case]())
            if arguments.bounds:
                show_bounds(config)
            else:
                show_gains(config, arguments.splits)


if __name__ == "__main__":
    main()
