import math
from collections import Counter

import pytest
import torch
from harness import Rig
from scipy import stats

from dpzv.errors import InputError
from dpzv.privacy.randomness import SecretRandom
from dpzv.transport.messages import Message, ProtocolError, key_tensors

NOISY = {"upload.epsilon": 4.0, "train.codec": "fp32"} | {
    f"clients.{name}.columns.x{n}.range": [-4, 4] for name in ("bank", "telecom") for n in range(4)
}


def test_every_upload_of_a_row_is_noised_and_charged(tmp_path):
    with Rig(tmp_path, NOISY) as rig:
        party = rig.talk().finish()["parties"]["bank"]
        noise, schedule = rig.clients["bank"].side.training.noise, rig.side.plan.schedule
    uploads, std = Counter(), noise.plan.noise.std
    for client, request, _ in rig.transcript:
        if client == "bank" and "embeddings" in request.tensors:
            embeddings = request.tensors["embeddings"]
            first = 420 if request.kind in ("evaluate", "holdout") else 0
            spanned = range(first, first + len(embeddings))
            uploads.update(schedule.batch(request.step) if request.kind == "step" else spanned)
            assert embeddings.std() == pytest.approx(std, rel=0.4)
    assert noise.plan.event.count == max(uploads.values()) + 1  # one prediction is set aside
    mu = 2 * math.sqrt(noise.plan.event.count) / noise.plan.noise.multiplier
    delta = stats.norm.cdf(mu / 2 - 4 / mu) - math.exp(4) * stats.norm.cdf(-mu / 2 - 4 / mu)
    assert delta == pytest.approx(1e-5, rel=0.01)
    assert party["upload_epsilon"] == pytest.approx(4.0, abs=1e-3)
    assert not party["uploads_reveal_columns"]
    assert (tmp_path / "bank" / "ledger.jsonl").exists()


def test_centre_and_differences_are_clipped_as_one_row(tmp_path, monkeypatch):
    with Rig(tmp_path, NOISY).until(0) as rig:
        noise = rig.clients["bank"].side.training.noise
        monkeypatch.setattr(SecretRandom, "normal", lambda self, n: torch.zeros(n).double())
        rows = torch.tensor([[1e6], [-1e6], [math.nan]])
        noise.step(1, rows.expand(3, 2), rows.expand(3, 8))
        released = noise.releases.recall("step", 1).view(3, 10)
    assert released.norm(dim=1).tolist() == pytest.approx([1, 1, 0], abs=0.02)


def test_noise_has_the_planned_size_and_a_retry_repeats_it(tmp_path):
    with Rig(tmp_path, NOISY).until(0) as rig:
        noise = rig.clients["bank"].side.training.noise
        first = noise.rows("final", 16, torch.zeros(10_000, 2))
        assert first.std() == pytest.approx(noise.plan.noise.std, rel=0.03)
    with Rig(tmp_path, NOISY, resume=True) as rig:
        noise = rig.clients["bank"].side.training.noise
        assert torch.equal(noise.rows("final", 16, torch.ones(10_000, 2)), first)
        noise.rows("predict", 0, torch.zeros(5, 2))
        with pytest.raises(InputError, match=r"upload\.predictions"):
            noise.rows("predict", 0, torch.zeros(5, 2))


def test_a_server_cannot_have_a_row_uploaded_twice():
    with pytest.raises(ProtocolError, match="distinct"):
        Message("rows", tensors=key_tensors(["ma", "mb", "ma"])).keys()


@pytest.mark.parametrize("settings", [{"upload.epsilon": 4.0}, NOISY | {"method": "vafl"}])
def test_an_upload_guarantee_that_would_not_hold_is_refused(tmp_path, settings):
    with Rig(tmp_path, settings) as rig, pytest.raises(InputError, match="would not be true"):
        rig.talk()
    assert not any("embeddings" in request.tensors for _, request, _ in rig.transcript)
