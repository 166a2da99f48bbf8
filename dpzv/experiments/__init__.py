"""Experiments that are made of ordinary runs."""
