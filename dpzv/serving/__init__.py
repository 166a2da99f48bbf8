"""A finished run's parties, kept standing to score rows over HTTP. See docs/serving.md."""
