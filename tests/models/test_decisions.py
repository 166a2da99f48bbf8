import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from dpzv.models import metrics
from dpzv.models.decisions import Ranking, confusion, decide


def scored(seed, rows=400, levels=25):
    """Scores with many ties, as sealed runs give, and whole weights of which some are 0."""
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < 0.2).astype(int)
    scores = (np.round(levels / (1 + np.exp(1 - 2 * labels - random.normal(size=rows)))) + 1) / (
        levels + 2
    )
    return scores, labels, random.integers(0, 4, rows).astype(float)


def both(scores):
    return np.column_stack([1 - scores, scores])


@pytest.mark.parametrize("seed", range(5))
def test_a_threshold_is_the_best_of_all_that_meet_its_target(seed):
    scores, labels, weights = scored(seed)
    ranking = Ranking.of(scores, labels, weights)

    def at(threshold):
        predicted = decide(both(scores), threshold)
        return tuple(
            figure(labels, predicted, sample_weight=weights)
            for figure in (reference.precision_score, reference.recall_score)
        )

    every = [at(threshold) for threshold in np.unique(scores[weights > 0])]
    assert at(ranking.for_recall(0.7))[1] == min(r for _, r in every if r >= 0.7)
    precision, recall = at(ranking.for_precision(0.5))
    assert precision >= 0.5
    assert recall == max(r for p, r in every if p >= 0.5)
    assert np.abs(scores[weights > 0] - ranking.for_recall(0.7)).min() > 0.01


def test_a_precision_out_of_reach_gives_the_best_one():
    ranking = Ranking.of(np.array([0.9, 0.8, 0.7, 0.2]), np.array([0, 1, 1, 0]))
    assert ranking.for_precision(0.99) == pytest.approx(0.45)


def test_one_class_or_a_diverged_model_has_no_ranking():
    assert Ranking.of(np.array([0.1, 0.2]), np.array([1, 0]), np.array([1.0, 0.0])) is None
    assert Ranking.of(np.array([0.1, np.nan]), np.array([1, 0])) is None


def test_curves_agree_with_scikit_learn_and_scipy():
    scores, labels, _ = scored(0, rows=5000, levels=10**6)
    curves = Ranking.of(scores, labels).curves()
    roc, rising = curves["roc"], curves["precision_recall"]
    assert len(roc["x"]) <= 60
    assert (roc["x"][0], roc["y"][0], roc["x"][-1], roc["y"][-1]) == (0, 0, 1, 1)
    auc = reference.roc_auc_score(labels, scores)
    assert reference.auc(roc["x"], roc["y"]) == pytest.approx(auc, abs=0.002)
    precision, recall, _ = reference.precision_recall_curve(labels, scores)
    assert set(zip(rising["x"], rising["y"], strict=True)) <= set(
        zip(recall.round(5), precision.round(5), strict=True)
    )
    ks = stats.ks_2samp(scores[labels == 1], scores[labels == 0]).statistic
    assert curves["ks"] == pytest.approx(ks)
    by_decile = labels[np.argsort(-scores)].reshape(10, -1).mean(1)
    assert [row["lift"] for row in curves["lift"]] == pytest.approx(by_decile / labels.mean())


def test_a_constant_score_lifts_nothing_however_the_file_is_sorted():
    curves = Ranking.of(np.full(100, 0.3), np.arange(100) < 10).curves()
    assert [row["lift"] for row in curves["lift"]] == pytest.approx([1] * 10)
    assert curves["ks"] == 0


def test_a_whole_weight_counts_as_that_many_rows():
    scores, labels, weights = scored(1)
    many, their_labels = (np.repeat(column, weights.astype(int)) for column in (scores, labels))
    assert Ranking.of(scores, labels, weights).curves() == Ranking.of(many, their_labels).curves()
    assert confusion(decide(both(scores), 0.4), labels, weights) == confusion(
        decide(both(many), 0.4), their_labels
    )
    for shape in both, lambda values: values[:, None]:
        expected = metrics.measure(shape(many), their_labels)
        assert metrics.measure(shape(scores), labels, weights) == pytest.approx(expected)
    gain = metrics.gain(both(scores), both(0 * scores), labels, 0, weights)["gain"]
    assert gain == pytest.approx(reference.roc_auc_score(their_labels, many) - 0.5)
