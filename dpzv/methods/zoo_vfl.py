"""ZOO-VFL (Zhang et al., CIKM 2021): zeroth order on the clients and on the server too."""

from dpzv.methods.base import Defaults, Tuning
from dpzv.methods.dpzv import Dpzv


class ZooVfl(Dpzv):
    """Every release, the head's too, is one noisy scalar."""

    tuning = Tuning(
        weak=Defaults(epochs=20, head_steps=1600, start_gain=1.0, rate=0.3),
        strong=Defaults(epochs=20, head_steps=1600, start_gain=1.0, rate=0.3),
        exact=Defaults(epochs=20, head_steps=1600, start_gain=1.0, rate=0.3),
    )
    zeroth_order_head = True
