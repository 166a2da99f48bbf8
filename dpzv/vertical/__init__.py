"""Vertical training: the steps that every run shares, and a folder for each protocol."""
