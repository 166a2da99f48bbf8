"""ZOO-VFL (Zhang et al., CIKM 2021): zeroth order on the clients and on the server too."""

from dpzv.vertical.open.methods.base import Defaults, Tuning
from dpzv.vertical.open.methods.dpzv import Dpzv


class ZooVfl(Dpzv):
    """Every release, the head's too, is one noisy scalar."""

    tuning = Tuning(
        weak=Defaults(epochs=20, start_gain=0.5, head_rate=2.0, head_steps=3200),
        strong=Defaults(epochs=20, start_gain=0.5, head_rate=2.0, head_steps=3200),
    )
    zeroth_order_head = True
