"""Typed results as text for the terminal, and as self-contained HTML pages."""
