"""The lifetime budget that a config names."""

from pathlib import Path
from typing import Protocol

from dpzv.config import Config
from dpzv.config.schema import Budget
from dpzv.errors import InputError
from dpzv.privacy.lifetime import LifetimeAccount, LifetimeBudget
from dpzv.privacy.plan import Neighbours
from dpzv.runs.outputs import is_run_file


class Budgeted(Protocol):
    """A config of vertical training or of fine-tuning."""

    @property
    def privacy(self) -> Budget: ...


def lifetime_budget(
    config: Budgeted, neighbours: Neighbours = "replace-one"
) -> LifetimeBudget | None:
    privacy = config.privacy
    if privacy.ledger is None or privacy.lifetime_epsilon is None or not privacy.lifetime_delta:
        return None
    limits = privacy.lifetime_epsilon, privacy.lifetime_delta
    return LifetimeBudget(Path(privacy.ledger), *limits, neighbours)


def lifetime_account(
    config: Budgeted,
    run: str,
    epsilon: float | None,
    delta: float,
    neighbours: Neighbours = "replace-one",
) -> LifetimeAccount | None:
    """For the run's `Releases`, which reserves the plan's ε just before the first release."""
    budget = lifetime_budget(config, neighbours)
    return LifetimeAccount(budget, run, epsilon, delta) if budget else None


def require_room(config: Config) -> None:
    """Refuse early a run that cannot fit. The binding check comes when its plan is reserved."""
    if budget := lifetime_budget(config):
        budget.check(
            None if config.why_not_private else config.privacy.epsilon, config.privacy.delta
        )


def require_apart(config: Budgeted, out: Path) -> None:
    """The run in `out` must not write one of its own files over the lifetime ledger."""
    if (budget := lifetime_budget(config)) and is_run_file(budget.path, out):
        raise InputError(
            f"privacy.ledger: the run in {out} has a file of its own at {budget.path}. Keep the "
            "lifetime ledger outside the run directory."
        )
