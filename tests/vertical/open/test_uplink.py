"""Shared directions and codecs of a few bits: who gets them, and what they send."""

import dataclasses
import tomllib

import pytest
import torch
from federations import CONFIG
from harness import Rig

from dpzv.config import build_config
from dpzv.config.settings import offered_settings, shared_settings
from dpzv.data.split import Counts
from dpzv.models.task import Task
from dpzv.transport import codec
from dpzv.vertical.open.client import OpenClient
from dpzv.vertical.open.hyperparameters import derive_plan
from dpzv.vertical.open.spec import SHARED_DIRECTIONS, EncoderInfo

OLD_FORM = {"train.direction_shape": "unit", "train.codec": "fp16"}
ROWS = 53  # in the first batch


def first_step(rig, client="bank"):
    return next((r, a) for name, r, a in rig.transcript if (name, r.kind) == (client, "step"))


def upload_bytes(rig):
    """For each row of a step, without the frame's header."""
    conversation = rig.clients["bank"].side.converse(rig.side.welcome("bank"))
    while (request := next(conversation)).kind != "step":
        pass
    return len(codec.wire.Frame.FromString(codec.encode(request)[0]).data) / ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "directions", "size"),
    [
        ({}, 128, 1 + 2 + 1 + 8),
        ({"train.directions": 64}, 64, 1 + 2 + 1 + 4),
        ({"train.directions": 8}, 8, 8 + 4),
        ({"train.codec": "int4"}, 128, 1 + 2 + 1 + 16),
        ({"train.codec": "fp16"}, 128, 8 + 64),
        ({"privacy.epsilon": float("inf")}, 128, 8 + 64),
        ({"train.direction_shape": "unit"}, 64, 8 + 128),
        ({"train.direction_shape": "dense"}, 64, 8 + 512),
        ({"model.encoder": "mlp"}, 64, 8 + 512),
        ({"clients.telecom.encoder": "mlp"}, 64, 1 + 2 + 1 + 4),
        ({"method": "vafl"}, 1, 8),
        ({"method": "vafl", "train.codec": "int4"}, 1, 1 + 2),
    ],
    ids=str,
)
def test_a_row_takes_the_bytes_that_its_form_says(tmp_path, settings, directions, size):
    common = {"model.embedding_dim": 4, "train.directions": None}
    with Rig(tmp_path, common | settings).until(0) as rig:
        assert (rig.side.terms.directions, upload_bytes(rig)) == (directions, size)


@pytest.mark.slow
def test_one_client_without_the_extension_gives_all_the_terms_of_protocol_1(tmp_path):
    def unaware(client, message):
        return dataclasses.replace(message, extensions=()) if client == "telecom" else message

    seeded = {"privacy.insecure_noise_seed": 1, "train.directions": None}
    with Rig(tmp_path / "mixed", seeded) as mixed, Rig(tmp_path / "old", seeded | OLD_FORM) as old:
        mixed.tamper = unaware
        assert mixed.talk().finish()["test"] == old.talk().finish()["test"]
    for _, request, answer in mixed.transcript:
        assert not {"shared_directions", "codec", "extensions"} & {*request.fields, *answer.fields}


def test_a_client_that_states_unit_directions_does_not_offer_to_share(tmp_path):
    with Rig(tmp_path) as rig:
        side = rig.clients["bank"].side
        side._config = build_config(tomllib.loads(CONFIG), OLD_FORM)
        assert not rig.until(0).side.terms.shared_directions


def test_unset_keys_are_compared_as_protocol_1_does_and_not_offered():
    unset, stated = (build_config(tomllib.loads(CONFIG), keys) for keys in ({}, OLD_FORM))
    assert shared_settings(unset, "bank", False) == shared_settings(stated, "bank", False)
    assert offered_settings(unset, "bank") | OLD_FORM == offered_settings(stated, "bank")
    assert not OLD_FORM.keys() & offered_settings(unset, "bank")


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_run_resumes_in_the_form_that_it_began_with(tmp_path, monkeypatch, shared):
    with monkeypatch.context() as patch:
        if not shared:
            patch.setattr(OpenClient, "extensions", ())
        with Rig(tmp_path).until(3):
            pass
    with Rig(tmp_path, resume=True) as rig:
        assert rig.talk().finish()["plan"]["shared_directions"] == shared
    assert first_step(rig)[0].step == 3
    assert first_step(rig)[0].tensors["differences"].shape[1] == (4 if shared else 8)


def test_shifts_count_once_among_the_measurements(tmp_path):
    with Rig(tmp_path).until(16, "holdout") as rig:
        offer, sent = rig.server.spec.offers["bank"], torch.zeros(420)
        for name, request, _ in rig.transcript:
            if name == "bank" and request.kind in ("fill", "step"):
                whole = request.kind == "fill"
                rows = slice(None) if whole else rig.side.plan.schedule.batch(request.step)
                sent[rows] += sum(tensor.shape[1] for tensor in request.tensors.values())
        assert sent.max() == rig.side.terms.measurements("bank", offer)


@pytest.mark.parametrize("name", ["int4", "int2"])
def test_a_rounded_gradient_is_the_logged_one_and_a_retry_gets_the_same(tmp_path, name):
    with Rig(tmp_path, {"method": "vafl", "train.codec": name}).until(1) as rig:
        request, answer = first_step(rig)
        frames = codec.encode(answer)
        assert codec.encode(rig.handle("bank", request)) == frames
        logged = rig.side.releases.recall("bank", 0)
    heard = codec.decode(frames[0], iter(()), lambda kind: 2 * ROWS).tensors["reply"]
    assert torch.cosine_similarity(heard.flatten(), logged, dim=0) > 0.95
    assert len(frames[0]) < 40 + 2 * ROWS


@pytest.mark.parametrize(
    ("epsilon", "shared", "sample"),
    [(1.0, True, 1024), (1.0, False, 2048), (8.0, True, 4096), (8.0, False, 4096)],
)
def test_the_head_takes_smaller_samples_only_beside_shared_directions(epsilon, shared, sample):
    config = build_config(
        {"data": {"dataset": "mnist", "clients": 1}}, {"privacy.epsilon": epsilon}
    )
    offer = EncoderInfo(width=4, columns=9, features=9, per_unit=True, trainable=True, fitted=False)
    offers = {"client1": offer.model_copy(update={"extensions": (SHARED_DIRECTIONS,) * shared})}
    counts, task = Counts(train=54_000, validation=0, test=0), Task(classes=("a", "b"))
    plan = derive_plan(config, counts, task, offers).terms.plan
    assert plan.head_sample_rate == sample / counts.train
    assert plan.epsilon == pytest.approx(epsilon, rel=0.01)
