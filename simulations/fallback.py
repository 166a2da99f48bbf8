"""Fallback models on Adult, from $DPZV_DATA: their accuracy, and what they cost.

The columns go in turn to the server and four clients, who know a third of the rows. Beside the one
model that serves all subsets of absent clients stands a model fitted for that subset alone.
"""

import logging
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from sealed import METHODS, adult
from sklearn.metrics import roc_auc_score

import dpzv
from dpzv.report.terminal import say, say_table
from dpzv.runs.directory import stored_config
from dpzv.vertical import refitting
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.prediction import FinishedServer

CLIENTS = "a", "b", "c", "d"
NEW_ROWS = 8_000


def dealt(table):
    columns = [name for name in table if name not in ("id", "y")]
    return {party: table[["id", *columns[at::5]]] for at, party in enumerate(("server", *CLIENTS))}


def timed(work):
    """The processor's time, which other programs on the machine do not lengthen."""
    started = time.process_time()
    return work(), time.process_time() - started


def main():
    logging.getLogger("dpzv").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    table = adult().sample(frac=1, random_state=0).reset_index(names="id")
    new, old = dealt(table[:NEW_ROWS]), dealt(table[NEW_ROWS:])
    labels, truth = table["y"][NEW_ROWS:], table["y"][:NEW_ROWS]
    server = old.pop("server").assign(y=labels)
    clients = {name: rows[: len(rows) // 3] for name, rows in old.items()}

    def auc(run, present):
        given = {party: new[party] for party in ("server", *present)}
        scores = dpzv.predict(run, given, missing="fallback")
        return f"{roc_auc_score(truth, scores.filter(like='probability_').iloc[:, 1]):.4f}"

    with tempfile.TemporaryDirectory() as folder:
        run, matched = Path(folder, "run"), Path(folder, "matched")
        for out, rows in (matched, len(clients["a"])), (run, len(server)):
            options = {"label": "y", "out": out, "settings": METHODS["randomised"]}
            result = dpzv.train(server[:rows], clients, **options)
            fitted = result["comparison"]["server_alone_rows"]
            say(f"The server alone on {fitted:,} rows: AUC {auc(out, ())}")
        finished = FinishedServer(stored_config(run, None), run, "refit", InMemoryInputs())
        say(f"Fitting for all subsets: {timed(finished.prepare)[1]:.1f} s")
        own, blank = (
            torch.zeros(1, finished.spec.own_features),
            refitting.blank_uploads(finished.spec, 1),
        )
        for name, uploads in ("all clients", blank), ("one client", {"a": blank["a"]}):
            seconds = timed(lambda u=uploads: [finished.predict(own, u) for _ in range(1000)])[1]
            say(f"One row with {name}: {seconds:.2f} ms")
        rows = [["abcd", auc(run, CLIENTS), ""]]
        for present in "abc", "a":
            shared = auc(run, present)
            with mock.patch.object(refitting, "_MOST_CLIENTS_APART", len(CLIENTS)):
                rows.append([present, shared, auc(run, present)])
        say_table(["Present", "One model for all", "A model of its own"], rows)


if __name__ == "__main__":
    main()
