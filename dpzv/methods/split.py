"""Split learning: first-order training in which every step waits for all the clients."""

from dpzv.methods.base import Defaults, Tuning
from dpzv.methods.vafl import Vafl


class Split(Vafl):
    tuning = Tuning(
        weak=Defaults(epochs=2, clip=0.1, rate=0.3, start_gain=1.0),
        strong=Defaults(epochs=2, clip=0.1),
        exact=Defaults(epochs=10),
    )
    synchronous = True
