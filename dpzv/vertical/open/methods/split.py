"""Split learning: first-order training in which every step waits for all the clients."""

from collections.abc import Collection, Iterable

from dpzv.vertical.open.methods.base import Pacing
from dpzv.vertical.open.methods.vafl import Vafl


class _Lockstep(Pacing):
    def may_answer(self, step: int, uploads: Iterable[int]) -> bool:
        return all(count > step for count in uploads)

    def clock(self, answered: Collection[int]) -> float:
        return min(answered)


class Split(Vafl):
    """Only the waiting differs from VAFL, so the two share their tuning."""

    @classmethod
    def pacing(cls, max_staleness: float) -> Pacing:
        return _Lockstep(max_staleness=0)
