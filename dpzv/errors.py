"""The exceptions that dpzv raises, and the exit code of each."""


class DpzvError(Exception):
    """Base of every error that carries a message meant for the user."""

    exit_code = 1
    is_echo = False  # it only passes on another party's failure


class InputError(DpzvError):
    """A config, a file or an argument is wrong, and the user can correct it."""

    exit_code = 2


class RunError(DpzvError):
    """A run that had valid input failed."""
