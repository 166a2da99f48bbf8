"""The control: encoders never move, and the whole budget goes to the head."""

from dpzv.methods.base import Defaults
from dpzv.methods.dpzv import Dpzv


class Frozen(Dpzv):
    """DPZV with a schedule of no steps."""

    defaults = Defaults(epochs=0)
    trains_clients = False
