"""Labels randomised once. All that follows is first order, and needs no further noise."""

from dpzv.vertical.open.methods.base import Defaults, Tuning
from dpzv.vertical.open.methods.vafl import Vafl


class LabelRr(Vafl):
    tuning = Tuning(
        weak=Defaults(epochs=10, start_gain=0.5, head_rate=2.0),
        strong=Defaults(epochs=20, start_gain=0.05, head_rate=2.0),
    )
    randomises_labels = True
