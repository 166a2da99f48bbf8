"""A grid of configs times seeds, each an ordinary run. See docs/experiments.md."""

from dpzv.sweeps.running import run_sweep

__all__ = ["run_sweep"]
