"""The sealed method's settings, by rule from public sizes alone."""

import math
from dataclasses import dataclass

from dpzv.models.task import Task

_TABLE_BITS = 10  # a row, from each client
_OTHER_BITS = 36
_MOST_SCORES = 12


@dataclass(frozen=True)
class Upload:
    """What each client sends about a row: `scores` numbers of `bits` each, in each round."""

    rounds: int
    scores: int
    bits: int

    @property
    def bits_a_row(self) -> int:
        return self.rounds * self.scores * self.bits


@dataclass(frozen=True)
class Shares:
    """Of μ², by round. Each client has `client`'s share, and all the shares add up to 1."""

    client: tuple[float, ...]
    head: tuple[float, ...]


def usual_bits(table: bool) -> int:
    """The cap on a row's bits, for a client that holds a plain `table`, or else images or text."""
    return _TABLE_BITS if table else _OTHER_BITS


def most_scores(task: Task) -> int:
    return max(task.outputs - 1, 1)


def default_upload(
    task: Task,
    rows: int,
    clients: int,
    epsilon: float,
    *,
    encrypted: bool,
    server_has_columns: bool,
    budget: int,
) -> Upload:
    """`rows` counts the training rows, and `budget` the bits that a client may send about each."""
    scores = min(most_scores(task), _MOST_SCORES, max(budget // 3, 1))
    # A second round halves what each release gets, and only corrects for other parties' columns.
    precision = rows * epsilon / math.sqrt(clients)
    shared = clients + server_has_columns > 1
    rounds = 2 if encrypted and shared and scores == 1 and precision >= 5_000 else 1
    return Upload(rounds, scores, min(budget // (rounds * scores), 6))


def default_shares(task: Task, clients: int, rounds: int, server_has_columns: bool) -> Shares:
    """For encrypted labels. Randomised ones are released once, with all of ε."""
    head = 0.25 if server_has_columns or task.outputs > 2 else 0.06
    return Shares(((1 - head) / (rounds * clients),) * rounds, (head / rounds,) * rounds)
