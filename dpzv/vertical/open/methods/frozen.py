"""The control: encoders never move, and the whole budget goes to the head."""

from dpzv.vertical.open.methods.base import Defaults, Tuning
from dpzv.vertical.open.methods.dpzv import Dpzv


class Frozen(Dpzv):
    """DPZV with a schedule of no steps."""

    tuning = Tuning(
        weak=Defaults(epochs=0, start_gain=2.0, head_rate=2.0),
        strong=Defaults(epochs=0, start_gain=2.0, head_rate=4.0),
    )
