"""Labels randomised once. All that follows is first order, and needs no further noise."""

from dpzv.methods.base import Defaults, Tuning
from dpzv.methods.vafl import Vafl


class LabelRr(Vafl):
    tuning = Tuning(
        weak=Defaults(epochs=10),
        strong=Defaults(epochs=10),
        exact=Defaults(epochs=10),
    )
    randomises_labels = True
