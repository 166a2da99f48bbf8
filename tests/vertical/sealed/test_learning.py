"""The learning half of sealed training, with plain sums in the place of encrypted ones."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

from dpzv.data import tables
from dpzv.data.dataset import Preprocessing
from dpzv.data.tabular import TableDataset
from dpzv.models.task import Task
from dpzv.vertical.sealed.basis import fit_basis
from dpzv.vertical.sealed.defaults import default_shares, default_upload, most_scores
from dpzv.vertical.sealed.head import PrivateHead, head_inputs
from dpzv.vertical.sealed.likelihood import Likelihood
from dpzv.vertical.sealed.packing import QUERY_SCALE, TARGET_SCALE
from dpzv.vertical.sealed.queries import Directions, make_queries, most_sums, water_filling
from dpzv.vertical.sealed.scores import Scorer, fit_scale
from dpzv.vertical.sealed.targets import integer_targets, sensitivity, target_columns

BINARY, MANY = Task(classes=("no", "yes")), Task(classes=tuple("abcd"))
REGRESSION = Task(label_range=(0.0, 1.0))
tasks = pytest.mark.parametrize("task", [BINARY, MANY, REGRESSION], ids=["two", "four", "values"])
channels = pytest.mark.parametrize("encrypted", [True, False], ids=["sums", "randomised"])


def encoded(frame):
    names = list(frame)
    table = tables.read_table("party", frame.assign(id=range(len(frame))), "id", tables.Dialect())
    dataset, rows = TableDataset([table], names), np.arange(len(frame))
    preprocessing = dataset.fit(rows)
    return torch.from_numpy(dataset.encode(preprocessing, rows)), preprocessing


def numbers(values):
    return encoded(pd.DataFrame(values).add_prefix("x"))


def labelled(task, rows, columns=4):
    """Columns, and labels that follow a linear model of them."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((rows, columns))
    logits = values @ rng.uniform(0.7, 1.3, (columns, task.outputs))
    if not task.classes:
        amounts = 0.5 + 0.06 * logits[:, 0] + 0.05 * rng.standard_normal(rows)
        return values, task.targets(torch.from_numpy(amounts))
    logits = 1.5 * values @ np.eye(columns, task.outputs) if task.outputs > 2 else logits * [0, 1]
    return values, torch.from_numpy((logits + rng.gumbel(size=logits.shape)).argmax(1))


@dataclass
class Run:
    scorers: list
    head: PrivateHead
    inputs: torch.Tensor


def train(task, labels, own, clients, *, encrypted, rounds=1, bits=6, std=3.0, epsilon=2.0):
    """`own` and each of `clients` is a matrix with its preprocessing."""
    generator, scores = torch.Generator().manual_seed(0), most_scores(task)
    scorers, head, codes = [Scorer.start(*each, bits) for each in clients], PrivateHead(task), []

    def noisy(sums):
        return sums + std * torch.randn(sums.shape, generator=generator)

    if not encrypted:
        classes, draws = max(task.outputs, 2), torch.rand(2, len(labels), generator=generator)
        keep = 1 / (1 + (classes - 1) * math.exp(-epsilon))
        labels = labels if task.classes else (draws[0] < (labels + 1) / 2).long()
        shifts = torch.randint(1, classes, labels.shape, generator=generator)
        labels = torch.where(draws[1] < keep, labels, (labels + shifts) % classes)
        for index, (matrix, _) in enumerate(clients):
            scorers[index] = scorers[index].after_labels(matrix, task, scores, labels, keep)
            codes.append(scorers[index].codes(matrix))
        inputs = head_inputs(own[0], codes, bits)
        head = head.after_labels(inputs, own[1], len(codes) * scores, labels, keep)
        return Run(scorers, head, inputs)
    targets = integer_targets(task, labels)
    for _ in range(rounds):
        for index, (matrix, _) in enumerate(clients):
            scorer = scorers[index]
            directions = scorer.directions(matrix, task, scores, std)
            queries = make_queries(scorer.basis, matrix, directions)
            sums = noisy(queries.sums(targets) / TARGET_SCALE)
            scorers[index] = scorer.after_sums(matrix, task, scores, std, queries, sums)
            codes.append(scorers[index].codes(matrix)[:, -scores:])
        inputs = head_inputs(own[0], codes, bits)
        head = head.after_release(inputs, own[1], len(codes) * scores, labels, std, noisy)
        targets = head.targets(inputs, labels)
    return Run(scorers, head, inputs)


def nothing(rows):
    return torch.zeros(rows, 0), Preprocessing()


def small_run(task, rounds=2):
    values, labels = labelled(task, 300)
    own, client = numbers(values[:, :1]), numbers(values[:, 1:])
    return train(task, labels, own, [client], encrypted=True, rounds=rounds), own, client, labels


def stored(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def extreme_labels(task):
    return torch.arange(task.outputs) if task.classes else torch.tensor([-1, 1, 0.3, 9, math.nan])


@tasks
def test_a_label_moves_its_target_by_at_most_the_sensitivity(task):
    labels = extreme_labels(task)
    guesses = torch.rand(20, target_columns(task), generator=torch.Generator().manual_seed(0))
    guesses[:4] = torch.tensor([[math.nan], [-5], [math.inf], [0.5 / TARGET_SCALE]])
    for guess in None, *guesses:
        targets = integer_targets(task, labels, guess)
        assert targets.abs().max() <= TARGET_SCALE
        moves = (targets[:, None] - targets).double().norm(dim=2) / TARGET_SCALE
        assert moves.max() == pytest.approx(sensitivity(task), rel=1e-12)


@tasks
def test_a_label_moves_the_heads_sums_by_at_most_the_sensitivity(task):
    run, own, _, labels = small_run(task, rounds=1)
    inputs, codes = run.inputs.clone(), most_scores(task)
    inputs[0], inputs[1] = 3, math.nan
    for head, row in (PrivateHead(task), 0), (run.head, 0), (run.head, 1):
        sums = []
        for label in extreme_labels(task)[:2]:
            neighbour = labels.index_fill(0, torch.tensor(row), label)
            head.after_release(inputs, own[1], codes, neighbour, 3.0, sums.append)
        assert len(sums) == 2
        least = 0.99 if row == 0 else 0
        assert least < (sums[0] - sums[1]).norm() / sensitivity(task) <= 1


@tasks
def test_the_head_depends_on_labels_through_its_release_alone(task):
    run, own, _, labels = small_run(task, rounds=1)

    def fitted(labels):
        arguments = run.inputs, own[1], most_scores(task), labels, 3.0
        return run.head.after_release(*arguments, torch.ones_like)(run.inputs)

    assert torch.equal(fitted(labels), fitted(labels.flip(0)))


@pytest.mark.parametrize("table", [True, False])
def test_no_row_of_the_queries_has_a_norm_above_one(table):
    matrix, preprocessing = numbers(labelled(BINARY, 300)[0])
    matrix[:4] = torch.tensor([[math.nan], [math.inf], [-3e38], [1e5]])
    scorer = Scorer.start(matrix, preprocessing if table else Preprocessing(), 4)
    directions = scorer.directions(matrix, BINARY, 1, 1.0)
    wild = Directions(directions.axes * 1e37, directions.loadings, directions.variances)
    for each in directions, wild:
        integers = make_queries(scorer.basis, matrix, each).integers.long()
        assert integers.shape[1] <= most_sums(300, BINARY, 1)
        assert 0.99 * QUERY_SCALE**2 < integers.square().sum(1).max() <= QUERY_SCALE**2


def test_no_shift_of_power_improves_on_water_filling():
    sizes = torch.tensor([900.0, 500, 300, 200, 1e-3], dtype=torch.float64)
    powers = water_filling(sizes, 0.2, 0.1, 3.0, 100)
    assert len(powers) == 4
    assert powers.sum() == pytest.approx(100)

    def recovered(powers):
        signal = sizes[:4] * 0.2**2
        return (sizes[:4] * powers * signal / (powers * (signal + 0.1) + 9)).sum()

    shifts = (torch.eye(4)[:, None] - torch.eye(4)).flatten(0, 1)
    assert max(recovered(powers + 0.1 * shift) for shift in shifts) == recovered(powers)


@pytest.mark.parametrize("keep", [None, 0.6])
def test_the_likelihood_agrees_with_autograd(keep):
    likelihood, logits = Likelihood(MANY, keep), torch.tensor([0.3, -1.0, 2.0, 0.0])
    channel = torch.eye(4) if keep is None else torch.full((4, 4), 0.4 / 3).fill_diagonal_(keep)
    slopes = torch.autograd.functional.jacobian(lambda at: (channel @ at.softmax(0)).log(), logits)
    fisher = slopes.T @ (slopes * (channel @ logits.softmax(0))[:, None])
    assert torch.allclose(
        likelihood.residuals(logits.expand(4, 4), torch.arange(4)), slopes, atol=1e-6
    )
    assert torch.allclose(likelihood.curvature(logits[None], torch.eye(4))[0], fisher, atol=1e-6)


@pytest.mark.slow
@tasks
@channels
def test_the_head_comes_close_to_a_pooled_linear_model(task, encrypted):
    values, labels = labelled(task, 4000)
    own, clients = numbers(values[:, :1]), [numbers(values[:, 1:2]), numbers(values[:, 2:])]
    run = train(task, labels, own, clients, encrypted=encrypted, rounds=2)
    found = task.scores(run.head(run.inputs)).numpy()
    if task.classes:
        pooled = LogisticRegression().fit(values, labels).predict_proba(values)
    else:
        pooled = LinearRegression().fit(values, (labels + 1) / 2).predict(values)[:, None]
    assert np.square(found - pooled).mean() < (0.05 if encrypted else 0.25) * pooled.var(0).mean()


@channels
def test_a_score_follows_bends_categories_and_interactions(encrypted):
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(-1, 1, (3, 4000))
    kinds = rng.choice(list("pqr"), 4000)
    logits = 3 * np.abs(a) + 3 * b * c - 1.5 * (kinds == "q") - 1
    labels = torch.from_numpy(logits > rng.logistic(size=4000)).long()
    client = encoded(pd.DataFrame({"a": a, "b": b, "c": c, "kind": kinds}))
    run = train(BINARY, labels, nothing(4000), [client], encrypted=encrypted)
    assert np.corrcoef(run.inputs[:, 0], logits)[0, 1] > 0.93


def test_a_second_round_corrects_for_another_partys_columns():
    rng = np.random.default_rng(0)
    shared, own = rng.standard_normal((2, 3000))
    amounts = 0.1 * (shared + own)
    labels = torch.from_numpy(amounts).float()
    # Alone, the first client does best to add the shared column. Beside the second it should not.
    clients = [numbers(np.c_[shared + 0.7 * rng.standard_normal(3000), own]), numbers(shared)]
    errors = []
    for rounds in 1, 2:
        run = train(
            REGRESSION, labels, nothing(3000), clients, encrypted=True, rounds=rounds, std=0.1
        )
        errors.append((run.head(run.inputs)[:, 0] - labels).square().mean())
    assert errors[1] < 0.6 * errors[0]


def test_class_weights_tilt_the_heads_odds():
    run = small_run(BINARY)[0]
    weighted = BINARY.model_copy(update={"class_weights": (1.0, 3.0)})
    tilted = PrivateHead.restore(weighted, run.head.state_dict())(run.inputs)
    tilt = (tilted - run.head(run.inputs)).diff(dim=1)
    assert torch.allclose(tilt, torch.tensor(math.log(3)), atol=1e-5)


@tasks
def test_stored_models_give_the_same_queries_codes_and_predictions(task):
    run, _, (matrix, _), _ = small_run(task)
    (scorer,) = run.scorers
    restored = Scorer.restore(stored(scorer.state_dict()))
    assert torch.equal(restored.codes(matrix), scorer.codes(matrix))
    directions = scorer.directions(matrix, task, most_scores(task), 3.0)
    again = make_queries(
        restored.basis, matrix, Directions.restore(stored(directions.state_dict()))
    )
    assert torch.equal(again.integers, make_queries(scorer.basis, matrix, directions).integers)
    head = PrivateHead.restore(task, stored(run.head.state_dict()))
    assert torch.equal(head(run.inputs), run.head(run.inputs))


@pytest.mark.parametrize("table", [True, False])
def test_a_rows_score_is_the_same_to_the_bit_alone_and_in_a_batch(table):
    matrix, preprocessing = numbers(labelled(BINARY, 600, 9)[0])
    basis = fit_basis(matrix, preprocessing if table else Preprocessing())
    weights = torch.from_numpy(np.random.default_rng(0).standard_normal((basis.width, 3)))
    together = basis.project(matrix, weights)
    assert torch.allclose(together, basis(matrix.double()) @ weights, atol=1e-3)
    for size in 1, 7:
        parts = [basis.project(rows, weights) for rows in matrix[-49:].split(size)]
        assert torch.equal(torch.cat(parts), together[-49:])


@pytest.mark.parametrize("bits", [1, 4])
def test_codes_use_their_bits_and_no_more_whatever_the_row(bits):
    values, labels = labelled(MANY, 300)
    client = torch.from_numpy(values).float(), Preprocessing()
    (scorer,) = train(MANY, labels, nothing(300), [client], encrypted=True, bits=bits).scorers
    wild = torch.tensor([[math.nan], [math.inf], [-3e38], [1e4]]).expand(4, 4)
    assert scorer.codes(torch.cat([client[0], wild])).unique().tolist() == list(range(2**bits))
    assert scorer.codes(wild[:0]).shape == (0, 3)


def test_an_extreme_score_does_not_coarsen_the_scale():
    scores = torch.linspace(0, 1, 5000, dtype=torch.float64)[:, None]
    scores[0] = 1e4
    assert fit_scale(scores, 4)[1].item() == pytest.approx(1 / 16, rel=0.1)


@tasks
def test_lost_releases_leave_constant_codes_and_a_usable_head(task):
    matrix, preprocessing = numbers(labelled(task, 100)[0])
    labels, scores = labelled(task, 100)[1], most_scores(task)
    scorer = Scorer.start(matrix, preprocessing, 4)
    for lost in True, False:
        queries = make_queries(scorer.basis, matrix, scorer.directions(matrix, task, scores, 0.1))
        sums = None if lost else queries.sums(integer_targets(task, labels)) / TARGET_SCALE
        scorer = scorer.after_sums(matrix, task, scores, 0.1, queries, sums)
    codes = scorer.codes(matrix)
    assert not codes[:, :scores].any()
    assert len(codes[:, scores].unique()) > 8
    inputs = head_inputs(nothing(100)[0], [codes], 4)
    head = PrivateHead(task).after_release(
        inputs, Preprocessing(), 2 * scores, labels, 1.0, lambda _: None
    )
    assert head(inputs).isfinite().all()


DEGENERATE = {
    "one row": lambda rng: (torch.ones(1, 3), Preprocessing()),
    "two rows": lambda rng: numbers([[0.5, 1.5], [1.5, 1.5]]),
    "no columns": lambda rng: nothing(40),
    "constant": lambda rng: numbers(np.ones((40, 2))),
    "constant pixels": lambda rng: (torch.ones(40, 5), Preprocessing()),
    "copies": lambda rng: numbers(rng.random((40, 1)).repeat(3, 1)),
    "mostly missing": lambda rng: numbers(np.r_[rng.random((2, 2)), np.full((38, 2), np.nan)]),
    "wide": lambda rng: numbers(rng.random((6, 30))),
    "many categories": lambda rng: encoded(pd.DataFrame({"c": [f"v{i % 70}" for i in range(300)]})),
}


@pytest.mark.slow
@tasks
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_tables_give_finite_predictions_under_any_noise(task, name):
    party = DEGENERATE[name](np.random.default_rng(0))
    labels = labelled(task, len(party[0]))[1]
    for labels_, settings in [
        (labels, {"encrypted": True, "std": 1e4, "rounds": 2}),
        (labels * 0, {"encrypted": True, "std": 0.0}),
        (labels, {"encrypted": False, "epsilon": 0.01}),
        (labels * 0, {"encrypted": False, "epsilon": math.inf}),
    ]:
        run = train(task, labels_, nothing(len(labels)), [party], **settings)
        assert all(model.weights.isfinite().all() for model in run.scorers[0].models)
        assert run.head(run.inputs).isfinite().all()


@tasks
@channels
def test_the_defaults_keep_within_the_bits_and_spend_the_whole_budget(task, encrypted):
    for budget in 1, 2, 5, 10, 36:
        for rows, clients, epsilon in (10, 1, 0.01), (10**6, 2, 1.0), (10**4, 9, math.inf):
            options = {"encrypted": encrypted, "server_has_columns": False, "budget": budget}
            upload = default_upload(task, rows, clients, epsilon, **options)
            assert 1 <= upload.bits_a_row <= budget
            assert upload.scores <= most_scores(task)
            assert encrypted or upload.rounds == 1
            shares = default_shares(task, clients, upload.rounds, False)
            assert clients * sum(shares.client) + sum(shares.head) == pytest.approx(1)
