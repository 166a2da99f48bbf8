"""`dpzv audit`: measurements of the privacy that a config claims. See docs/experiments.md."""
