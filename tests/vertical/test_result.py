from contextlib import suppress

import numpy as np
import pytest
from harness import Rig

from dpzv.models import metrics
from dpzv.privacy import accounting
from dpzv.privacy.plan import Event


def test_epsilon_is_the_whole_plans_when_a_client_chooses_to_stop(tmp_path):
    with Rig(tmp_path, {"network.on_lost": "continue"}) as rig:
        conversation = rig.clients["bank"].converse()

        def until_the_second_reply(answer=None):
            with suppress(StopIteration):
                while not (answer and answer.tensors and answer.step == 1):
                    answer = yield conversation.send(answer)
                assert rig.server.go_on_without("bank")

        rig.clients["bank"].converse = until_the_second_reply
        result, plan = rig.talk().finish(), rig.side.plan
    privacy = result["privacy"]
    assert result["parties"]["bank"]["steps"] == 2 < plan.schedule.steps
    assert privacy["epsilon"] == plan.epsilon == pytest.approx(8, rel=0.01)
    assert accounting.epsilon([Event(**e) for e in privacy["events"]], 1e-5) == plan.epsilon


def test_many_lost_steps_get_a_notice(tmp_path):
    with Rig(tmp_path) as rig:
        rig.until(8)
    log = tmp_path / "server" / "releases.log"
    log.write_bytes(log.read_bytes()[:16])  # as a power cut before the first sync may leave it
    (tmp_path / "server" / "checkpoint.safetensors").unlink()
    with Rig(tmp_path, resume=True) as rig:
        notices = rig.talk().finish()["notices"]
    assert any("steps of the head were charged, but lost" in notice for notice in notices)


def test_the_interval_of_the_gain_has_the_closed_forms_width():
    labels = np.zeros(2000, int)
    joint = np.eye(3)[(np.arange(2000) >= 1600).astype(int)]
    found = metrics.gain(joint, np.eye(3)[[2] * 2000], labels, seed=0)
    assert found["gain"] == pytest.approx(0.8)
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * (0.16 / 2000) ** 0.5, rel=0.15)
