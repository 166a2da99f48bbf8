"""The attackers' fitting, against known answers."""

import numpy as np
import torch
from sklearn.linear_model import LinearRegression

from dpzv.audits.least_squares import View, factorise, r2_score, ridge_predictions


def test_the_linear_model_is_least_squares_where_there_is_no_noise():
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(60, 5, generator=random, dtype=torch.float64) + 3
    targets = rows @ torch.randn(5, 2, generator=random, dtype=torch.float64) - 7
    expected = LinearRegression().fit(rows[:20], targets[:20]).predict(rows[20:])
    assert np.allclose(
        next(ridge_predictions(rows[:20], targets[:20], rows[20:])), expected, atol=1e-3
    )


def test_factoring_recovers_rows_that_no_single_upload_determines():
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(400, 12, generator=random)
    views = [
        View(batch, rows[batch] @ torch.randn(12, 4, generator=random) + 1)
        for _ in range(10)
        for batch in torch.randperm(400, generator=random).chunk(4)
    ]
    factors = factorise(views, 400, 12)
    assert (
        r2_score(next(ridge_predictions(factors[:20], rows[:20], factors[20:])), rows[20:]) > 0.999
    )
