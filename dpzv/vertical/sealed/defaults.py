"""The sealed method's settings, by rule from public sizes alone."""

import math
from dataclasses import dataclass

from dpzv.models.task import Task

_TABLE_BITS = 10  # a row, from each client
_OTHER_BITS = 36
_MOST_SCORES = 12
_FEWEST_BITS, _COARSE_BITS, _FINE_BITS = 3, 4, 6  # of a score
_TWO_ROUNDS_PRECISION = 5_000  # rows × ε / √clients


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
    scores = min(most_scores(task), _MOST_SCORES, max(budget // _FEWEST_BITS, 1))
    parties = clients + server_has_columns
    # A second round halves what each release gets, and mostly corrects for others' columns.
    precise = rows * epsilon / math.sqrt(clients) >= _TWO_ROUNDS_PRECISION
    affordable = scores == 1 and budget >= 2 * _FEWEST_BITS
    rounds = 2 if encrypted and parties > 1 and precise and affordable else 1
    if task.outputs == 2 and parties <= 2 and budget <= _TABLE_BITS:
        # Finer scores add nothing here. Nor does a lone client's second round add much, since the
        # refit head has the other columns, and it would tell the server twice as much.
        rounds = rounds if clients > 1 else 1
        return Upload(rounds, 1, min(budget // rounds, _COARSE_BITS))
    return Upload(rounds, scores, min(budget // (rounds * scores), _FINE_BITS))


def default_shares(task: Task, clients: int, rounds: int, server_has_columns: bool) -> Shares:
    """For encrypted labels. Randomised ones are released once, with all of ε."""
    head = 0.25 if server_has_columns or task.outputs > 2 else 0.06
    return Shares(((1 - head) / (rounds * clients),) * rounds, (head / rounds,) * rounds)
