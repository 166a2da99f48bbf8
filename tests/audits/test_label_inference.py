"""What a client infers about labels."""

import math

import numpy as np
import pandas as pd
import pytest

from dpzv.report.audit import audit_page


@pytest.mark.slow
def test_first_order_replies_give_labels_away_unless_they_are_noised(run_audit, tmp_path):
    audit = run_audit({"audit.parts": "labels", "audit.epsilons": [1, math.inf]})
    runs = {(run.method, run.epsilon): run for run in audit.labels.runs}
    assert audit.labels.metric == "auc"
    for method in "split", "vafl":
        assert runs[method, None].best("sign") > 0.99
        assert runs[method, 1].best("sign", "size") < 0.62
    own = runs["dpzv", 1].best("features")
    assert runs["dpzv", None].best("sign", "size") < own < 0.9
    assert own > 0.75
    assert runs["vafl", None].best("noise") < 0.6
    assert runs["dpzv", 1].best("guess") == 0.5
    assert "does not hold" in audit_page(audit)  # the noise is seeded


@pytest.mark.slow
def test_labels_that_no_feature_predicts_leak_through_replies_alone(run_audit, federation):
    path = federation.parent / "labels.csv"
    pd.read_csv(path).assign(y=np.random.default_rng(0).random(600)).to_csv(path, index=False)
    settings = {"server.label_range": [0.0, 1.0], "audit.epsilons": math.inf, "train.epochs": 9}
    settings |= {"audit.parts": "labels", "audit.most_replies": 40}
    labels = run_audit(settings | {"audit.methods": "vafl,label-rr,frozen"}).labels
    vafl, refused, frozen = labels.runs
    assert labels.metric == "r2"
    assert vafl.best("sign") > 0.6
    assert vafl.best("features", "encoder", "encoder_unseen") < 0.05
    assert (vafl.shortened, vafl.epochs) == (True, 2)
    assert "classification" in refused.skipped
    assert frozen.best("sign", "size") is None
