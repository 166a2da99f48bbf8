"""A lender with columns, dates and weights, and partners who know some of its customers."""

import numpy as np
import pandas as pd

import dpzv

SEALED = {"method": "sealed", "sealed.labels": "randomised"}
OPEN = {"method": "dpzv", "train.steps": 4, "head.steps": 10, "model.embedding_dim": 2}
PROTOCOLS = {"sealed": SEALED, "open": OPEN}


def tables(rows=500, seed=0, clients=("bank", "telecom"), known=1.0):
    """The label rises with the server's `income` and each client's `signal`, and no other."""
    random = np.random.default_rng(seed)
    ids, income = np.arange(rows) + 1000, random.normal(size=rows).round(3)
    signals = random.normal(size=(len(clients), rows)).round(3)
    risk = income + signals.sum(0) + 0.3 * random.normal(size=rows)
    server = pd.DataFrame(
        {
            "id": ids,
            "y": np.where(risk > 1, "yes", "no"),
            "income": income,
            "region": random.choice(["north", "south"], rows),
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(random.permutation(rows), "D"),
            "w": random.integers(1, 4, rows),
        }
    )
    partners = {
        name: pd.DataFrame({"id": ids, "noise": random.normal(size=rows), "signal": signal})
        for name, signal in zip(clients, signals, strict=True)
    }
    return server, {name: frame[: round(known * rows)] for name, frame in partners.items()}


def train(out, server, clients, settings):
    usual = {"privacy.insecure_noise_seed": 1, "server.drop": ["day", "w"]}
    return dpzv.train(server, clients, label="y", out=out, epsilon=8, settings=usual | settings)


def log_odds(scores):
    return np.log(scores["probability_yes"] / scores["probability_no"])
