from contextlib import suppress

import pytest
from harness import Rig

from dpzv.privacy import accounting
from dpzv.privacy.plan import Event


def test_epsilon_is_the_whole_plans_when_a_client_chooses_to_stop(tmp_path):
    with Rig(tmp_path, {"network.on_lost": "continue"}) as rig:
        conversation = rig.clients["bank"].converse()

        def until_the_second_reply(answer=None):
            with suppress(StopIteration):
                while not (answer and answer.tensors and answer.step == 1):
                    answer = yield conversation.send(answer)
                assert rig.run.server.go_on_without("bank")

        rig.clients["bank"].converse = until_the_second_reply
        result, plan = rig.talk().finish(), rig.trainer.plan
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
