"""Labels randomised once. All that follows is first order, and needs no further noise."""

from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.vertical.open.methods.base import Defaults, Tuning
from dpzv.vertical.open.methods.vafl import Vafl
from dpzv.vertical.open.plan import OpenPlan


class LabelRr(Vafl):
    tuning = Tuning(
        weak=Defaults(epochs=10, start_gain=0.5, head_rate=2.0),
        strong=Defaults(epochs=20, start_gain=0.05, head_rate=2.0),
    )

    @classmethod
    def require_task(cls, task: Task) -> None:
        if not task.classes:
            raise InputError("method 'label-rr' is for classification only")

    @classmethod
    def default_clip(cls, usual: float) -> None:
        return None

    @classmethod
    def calibrate(cls, draft: OpenPlan, epsilon: float, head_share: float, paper: bool) -> OpenPlan:
        return draft.model_copy(update={"epsilon": epsilon, "label_epsilon": epsilon})
