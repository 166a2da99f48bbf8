"""The lifetime budget that a config names."""

from pathlib import Path
from typing import Protocol

from dpzv.config import Config
from dpzv.config.schema import Budget
from dpzv.privacy.lifetime import LifetimeBudget
from dpzv.privacy.plan import Neighbours


class _Budgeted(Protocol):
    @property
    def privacy(self) -> Budget: ...


def lifetime_budget(
    config: _Budgeted, neighbours: Neighbours = "replace-one"
) -> LifetimeBudget | None:
    privacy = config.privacy
    if privacy.ledger is None or privacy.lifetime_epsilon is None or not privacy.lifetime_delta:
        return None
    limits = privacy.lifetime_epsilon, privacy.lifetime_delta
    return LifetimeBudget(Path(privacy.ledger), *limits, neighbours)


def require_room(config: Config) -> None:
    """Refuse early a run that cannot fit. The binding check comes when its plan is reserved."""
    if budget := lifetime_budget(config):
        budget.check(
            None if config.why_not_private else config.privacy.epsilon, config.privacy.delta
        )
