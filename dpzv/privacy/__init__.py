"""The guarantee: plan, accounting, clipping, noise and ledger. See docs/guarantee.md."""
