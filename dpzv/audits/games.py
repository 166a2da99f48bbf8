"""The lower bounds of a vertical config: which games apply, their sizes, and playing one."""

from typing import NamedTuple

import numpy as np

from dpzv.audits import head, replies
from dpzv.audits.bound import Bound, default_guesses, flip_coins, lower_bound
from dpzv.audits.canaries import side_labels
from dpzv.audits.options import HEAD, REPLIES, Options
from dpzv.audits.staging import Stage
from dpzv.config import Config
from dpzv.errors import InputError
from dpzv.vertical.open.spec import ServerSpec

GAMES = {REPLIES: replies.GAME, HEAD: head.GAME}


class Stakes(NamedTuple):
    canaries: int
    guesses: int


def fix_stakes(part: str, setup: ServerSpec, options: Options) -> Stakes:
    """From the plan and the options alone, before any run."""
    rows = setup.terms.counts.train
    for key, count in ("canaries", options.canaries), ("guesses", options.guesses):
        if count and count > rows:
            raise InputError(
                f"audit.{key} is {count:,}, but there are only {rows:,} training rows. Lower it."
            )
    canaries = options.canaries or max(GAMES[part].canaries(setup), options.guesses or 0)
    return Stakes(canaries, options.guesses or default_guesses(canaries))


def play(
    part: str, stage: Stage, config: Config, setup: ServerSpec, stakes: Stakes, confidence: float
) -> Bound:
    """One run under the config's own plan, with every label made up."""
    game = GAMES[part]
    coins = flip_coins(stakes.canaries, config.privacy.insecure_noise_seed)
    sides = np.concatenate([coins, game.others(setup.terms.counts.train - len(coins))])
    with stage.open(config, side_labels(setup.task, sides)) as run:
        run.enrol()
        scores = game.play(run, len(coins))
    return lower_bound(scores.numpy(), coins, stakes.guesses, confidence, config.privacy.delta)
