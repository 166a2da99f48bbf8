"""The lifetime budget that a config names."""

from pathlib import Path

from dpzv.config import Config
from dpzv.privacy.lifetime import LifetimeBudget


def lifetime_budget(config: Config) -> LifetimeBudget | None:
    privacy = config.privacy
    if privacy.ledger is None or privacy.lifetime_epsilon is None or not privacy.lifetime_delta:
        return None
    return LifetimeBudget(Path(privacy.ledger), privacy.lifetime_epsilon, privacy.lifetime_delta)


def require_room(config: Config) -> None:
    """Refuse early a run that cannot fit. The binding check comes when its plan is reserved."""
    if budget := lifetime_budget(config):
        budget.check(
            None if config.why_not_private else config.privacy.epsilon, config.privacy.delta
        )
