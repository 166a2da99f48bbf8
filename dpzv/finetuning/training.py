"""The one loop of all four methods: charge a step, release it, apply it."""

import time
from collections.abc import Callable
from pathlib import Path

from dpzv import storage
from dpzv.errors import InputError
from dpzv.finetuning.optimisers import Optimiser
from dpzv.finetuning.plan import STEPS, SinglePlan
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.progress import CheckpointTimer


class TrainingLoop:
    """After a crash, a charged step is taken from the log or skipped. It is never redone."""

    def __init__(
        self,
        optimiser: Optimiser,
        plan: SinglePlan,
        releases: Releases,
        random: SecretRandom,
        checkpoint: Path,
    ) -> None:
        self.step, self.updates, self.seconds = 0, 0, 0.0
        self._optimiser, self._plan, self._releases, self._random = (
            optimiser,
            plan,
            releases,
            random,
        )
        self._checkpoint = checkpoint
        self._timer = CheckpointTimer()
        self._consistent = True  # false while the weights are ahead of `step`
        if checkpoint.exists():
            fields = storage.load_tensors_into(checkpoint, optimiser.state())
            self.step, self.updates, self.seconds = (
                fields["step"],
                fields["updates"],
                fields["seconds"],
            )
            optimiser.restored(self.updates)
        if self.step > releases.next_index(STEPS):
            raise InputError(
                f"{checkpoint} is at step {self.step}, which the ledger beside it has not charged: "
                "the ledger is an older copy, so this run cannot go on."
            )
        self._saved = self.step

    def run(self, stepped: Callable[[], None]) -> None:
        """However it ends, short of a kill, the last whole step is in the checkpoint."""
        try:
            while self.step < self._plan.steps:
                self._take_step()
                if self._timer.due:
                    self._save()
                stepped()
        finally:
            # Where the log can rebuild the weights, a finished run needs no copy of them.
            if self._consistent and not (self._optimiser.replays and self.step == self._plan.steps):
                self._save()

    def _take_step(self) -> None:
        step, optimiser, started = self.step, self._optimiser, time.monotonic()
        usable = optimiser.replays or step >= self._releases.next_index(STEPS)
        released = self._releases.release(
            STEPS,
            step,
            lambda: optimiser.release(step, self._plan.batch(step, self._random).tolist()),
        )
        self._consistent = False
        if released is not None and usable:
            optimiser.apply(step, released)
            self.updates += 1
        self.step += 1
        self._consistent = True
        self.seconds += time.monotonic() - started

    def _save(self) -> None:
        if self._saved != self.step:
            fields = {"step": self.step, "updates": self.updates, "seconds": self.seconds}
            with self._timer.saving():
                storage.write_tensors(self._checkpoint, self._optimiser.state(), fields)
            self._saved = self.step
