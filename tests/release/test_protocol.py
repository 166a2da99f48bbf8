"""Protocol 1, against the frames that a released client and server exchanged.

A released peer refuses any field that it does not know, so the fields must be exactly the same.
"""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from release import wire
from release.baseline import command, free_address, leaves, read_result, recorded
from release.figures import assert_same_result, assert_same_scores

pytestmark = pytest.mark.usefixtures("stored")

RELEASED = recorded("wire")
FRAMES = wire.Frames(RELEASED["descriptor"])
BOTH = "pair.toml", "--insecure", "--out", "run", "--set", "data.matching=plain"


def fields(frame):
    return json.loads(frame.get("fields", "{}"))


def outline(frame):
    shape = {key: frame.get(key) for key in ("kind", "step", "tensors")}
    return shape | {"fields": sorted(leaves(fields(frame)))}


def floats(frame):
    return np.frombuffer(base64.b64decode(frame["data"]), "<f4")


def run_of(turns):
    return next(fields(answer)["run"] for _, answer in turns if answer["kind"] == "offer")


def as_released_client(turns, *flags):
    """Say a released client's part to a new server, and check each answer."""

    def speak(address):
        with wire.calling(address, "bank") as ask:
            return [[request, FRAMES.read(ask(FRAMES.write(request)))] for request, _ in turns]

    with free_address() as address, ThreadPoolExecutor(1) as threads:
        spoken = threads.submit(speak, address)
        command("server", *BOTH, "--listen", address, *flags)
    for (_, answer), (_, released) in zip(spoken.result(), turns, strict=True):
        assert outline(answer) == outline(released)
        assert_same_result(fields(answer), fields(released))
        if answer["kind"] == "step":
            assert floats(answer) == pytest.approx(floats(released), rel=1e-2, abs=1e-3)
        else:
            assert answer.get("data") == released.get("data")
    return spoken.result()


def as_released_server(turns, *flags):
    """Say a released server's part to a new client, and check each request."""
    heard = []

    def answer(name, frame):
        heard.append((name, FRAMES.read(frame)))
        return FRAMES.write(turns[len(heard) - 1][1])

    with wire.serving(answer) as address:
        command("client", *BOTH, "--name", "bank", "--server", address, *flags)
    for (name, request), (released, _) in zip(heard, turns, strict=True):
        assert (name, outline(request)) == ("bank", outline(released))
        assert_same_result(fields(request), fields(released))
        if request["kind"] == "ids":
            assert request["data"] == released["data"]
        elif request["kind"] == "fill":  # later uploads follow the client's secret directions
            assert floats(request) == pytest.approx(floats(released), abs=1e-4)


def test_a_new_server_answers_as_the_released_one_did():
    run = run_of(as_released_client(RELEASED["train"]))
    assert_same_result(read_result("run"), RELEASED["result"])
    turns = json.loads(json.dumps(RELEASED["predict"]).replace(run_of(RELEASED["train"]), run))
    as_released_client(turns, "--predict", "new/server.csv")
    assert_same_scores(pd.read_csv("run/server/scores.csv"), RELEASED["scores"], 5e-3)


def test_a_new_client_asks_as_the_released_one_did():
    as_released_server(RELEASED["train"])
    as_released_server(RELEASED["predict"], "--predict", "new/bank.csv")
