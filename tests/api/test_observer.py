"""A callback sees the server's metrics, and changes nothing."""

import json
import signal

import pytest
import torch
from federations import make_frames

import dpzv
from dpzv.api.observer import Observer

SETTINGS = {
    "method": "dpzv",
    "privacy": {"epsilon": float("inf"), "insecure_noise_seed": 0},
    "train": {"steps": 3, "evaluations": 1},
    "head.steps": 3,
}


def test_a_callback_that_meddles_and_raises_sees_every_row_and_changes_nothing(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    seen = []

    def meddle(row):
        seen.append(json.dumps(row))
        row.clear()
        torch.manual_seed(len(seen))
        raise (StopIteration, SystemExit, KeyboardInterrupt, dpzv.RunError)[len(seen) % 4]

    plain, watched = (
        dpzv.train(*make_frames(80), label="y", out=tmp_path / out, settings=SETTINGS, callback=use)
        for out, use in (("plain", None), ("watched", meddle))
    )
    assert (plain["test"], plain["test_refit"]) == (watched["test"], watched["test_refit"])
    assert seen == (tmp_path / "watched/server/metrics.jsonl").read_text().splitlines()[1:]
    assert {json.loads(row)["kind"] for row in seen} == {"step", "evaluation"}
    assert caplog.text.count("the callback raised") == 1


def test_ctrl_c_during_a_callback_still_stops_the_run():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Observer(lambda row: signal.raise_signal(signal.SIGINT))({})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_a_callback_must_be_callable():
    with pytest.raises(dpzv.InputError, match="callback=print"):
        Observer([])
