"""Encoders, heads, losses and the refit model."""
