"""Split learning: first-order training in which every step waits for all the clients."""

from dpzv.vertical.open.methods.vafl import Vafl


class Split(Vafl):
    """Only the waiting differs from VAFL, so the two share their tuning."""

    synchronous = True
