"""Seeded directions, two-point estimates, and the update that they drive."""
