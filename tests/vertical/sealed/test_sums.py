"""Encrypted sums against plain integer ones, and what each side does with bad words."""

import hashlib
import math
import sys

import numpy as np
import pytest
from scipy import stats

from dpzv.errors import InputError
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.vertical.sealed import bfv
from dpzv.vertical.sealed.bfv import DEGREE, PLAIN_MODULUS, PRIMES, moduli
from dpzv.vertical.sealed.packing import SUM_SCALE, Layout, MalformedWords, choose_layout
from dpzv.vertical.sealed.queries import quantise_queries
from dpzv.vertical.sealed.sums import (
    EncryptedTargets,
    ServerKey,
    check_request,
    unmask,
)

seal = pytest.mark.seal


@pytest.fixture(scope="module")
def key():
    return ServerKey("run", 0)


def mechanism(std=0.0, seed=0):
    return GaussianMechanism(Noise(clip=0.5, multiplier=2 * std), SecretRandom(seed))


def client_of(key, layout, targets):
    return EncryptedTargets(layout, "run", 0, key.public_key, key.encrypt(layout, targets))


def ask(client, queries, progress=None):
    steps = client.request(queries.__getitem__, SecretRandom())
    try:
        while True:
            (progress if progress is not None else []).append(next(steps))
    except StopIteration as stop:
        return stop.value


def released(key, layout, queries, targets, std=0.0):
    request = ask(client_of(key, layout, targets), queries)
    check_request(layout, request.words)
    answer = key.answer(layout, request.words, mechanism(std))
    assert (request.words.shape, answer.shape) == (layout.request_shape, layout.answer_shape)
    return unmask(answer, request.masks)


def random_case(layout, seed=0):
    rng = np.random.default_rng(seed)
    queries = quantise_queries(rng.standard_normal((layout.rows, layout.directions)))
    return queries, rng.integers(-1024, 1025, (layout.rows, layout.columns))


@seal
@pytest.mark.parametrize(
    "layout",
    [
        Layout(1, 1, 1, 1),
        Layout(8191, 1, 2, 1),
        Layout(8192, 1, 2, 1),
        Layout(8193, 1, 2, 1),
        Layout(4097, 1, 9, 4),
        Layout(1000, 3, 7, 3),
        Layout(819, 10, 3, 2),
        Layout(3, 2048, 5, 4),
        Layout(2, 8192, 2, 1),
        Layout(2, 4097, 2, 1),
    ],
    ids=str,
)
def test_encrypted_sums_equal_plain_integer_sums(key, layout):
    queries, targets = random_case(layout)
    exact = queries.astype(np.int64).T @ targets
    assert np.array_equal(released(key, layout, queries, targets) * SUM_SCALE, exact)


@seal
@pytest.mark.parametrize("rows", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_the_largest_sums_of_either_sign_are_exact(key, rows):
    layout = choose_layout(rows, 1, 1)
    client = client_of(key, layout, np.full((rows, 1), -1024, np.int16))
    for query in 4096, -4096, 0:
        request = ask(client, np.full((rows, 1), query, np.int16))
        sums = unmask(key.answer(layout, request.words, mechanism()), request.masks)
        assert sums.tolist() == [[-rows * query / 4096]]


@pytest.mark.parametrize("mask", [0, 1, PLAIN_MODULUS // 2, PLAIN_MODULUS - 1])
def test_the_sums_of_the_most_rows_keep_their_sign_under_any_mask(mask):
    rows = choose_layout(2**23 - 1, 1, 1).rows
    answer = np.uint64([[(mask + total * SUM_SCALE) % PLAIN_MODULUS for total in (rows, -rows)]])
    assert unmask(answer, np.uint64([[mask, mask]])).tolist() == [[rows, -rows]]


@seal
def test_progress_rises_to_one(key):
    layout, progress = Layout(10, 1, 100, 1), []
    queries, targets = random_case(layout)
    ask(client_of(key, layout, targets), queries, progress)
    assert 0 < progress[0] < progress[-1] == 1


@seal
@pytest.mark.parametrize(
    ("old", "new", "reach"), [([512], [-512], 1), ([1024, 0, 0], [0, 0, 1024], math.sqrt(2))]
)
def test_a_label_moves_the_sums_by_at_most_its_sensitivity(key, old, new, reach):
    layout = choose_layout(50, len(old), 4)
    _, targets = random_case(layout)
    raw = np.random.default_rng(1).standard_normal((50, 4))
    for row, least in ([1e9, -1e9, 3e8, 1], 0.999), ([1, np.nan, 0, 0], 0):
        raw[7], sums = row, []
        for targets[7] in old, new:
            sums.append(released(key, layout, quantise_queries(raw), targets))
        assert least * reach <= np.linalg.norm(sums[0] - sums[1]) <= math.ceil(least) * reach


@seal
def test_released_noise_has_the_planned_size(key):
    layout = choose_layout(2, 1024, 8, 3.0)
    queries, targets = random_case(layout)
    exact = queries.astype(np.int64).T @ targets / SUM_SCALE
    noise = (released(key, layout, queries, targets, std=3.0) - exact).ravel()
    assert noise.std() == pytest.approx(3.0, rel=0.03)
    assert stats.kstest(noise / 3.0, "norm").pvalue > 1e-4


@pytest.mark.parametrize("std", [1e-7, 1e-4, 1.0, 7.3, 900_000.0])
def test_an_answer_is_the_noisy_sum_rounded_in_exact_arithmetic(std):
    """So the mask, its size and its wrap change nothing that sum + noise does not decide."""
    rng, t = np.random.default_rng(0), PLAIN_MODULUS
    sums = rng.integers(-(2**40), 2**40, 600)
    masks = np.concatenate([rng.integers(0, t, 200), -sums[200:400] % t, np.tile([0, t - 1], 100)])
    answer = mechanism(std).masked_sums(((sums + masks) % t).astype(np.uint64), SUM_SCALE, t)
    grid = max(2 ** round(math.log2(std * SUM_SCALE / 1024)), 1)
    noise = (SecretRandom(0).normal(600) * (std * SUM_SCALE)).tolist()
    expected = []
    for total, x in zip((sums + masks).tolist(), noise, strict=True):
        top, bottom = x.as_integer_ratio()
        expected.append((2 * (total * bottom + top) + grid * bottom) // (2 * grid * bottom) * grid)
    assert answer.tolist() == [value % t for value in expected]


def test_quantised_rows_never_exceed_the_norm_and_never_grow():
    rng = np.random.default_rng(0)
    raw = rng.standard_normal((3000, 5)) * 10 ** rng.uniform(-3, 3, (3000, 1))
    integers = quantise_queries(raw).astype(np.int64)
    clipped = raw / np.maximum(np.linalg.norm(raw, axis=1, keepdims=True), 1) * 4096
    assert (integers**2).sum(1).max() <= 4096**2
    assert np.array_equal(integers, np.trunc(clipped))
    odd = np.array([[np.nan, 1], [1, -np.inf], [1e308, 1e308], [0, 0], [-1, 0], [0, 0.5]])
    assert quantise_queries(odd).tolist() == [[0, 0]] * 4 + [[-4096, 0], [0, 2048]]


@seal
def test_a_party_cannot_pass_its_own_bounds_by_mistake(key):
    layout = Layout(1, 1, 2, 1)
    for targets in [[1025]], [[-1025]], [[0.5]], [[1], [1]]:
        with pytest.raises(ValueError, match="Targets must"):
            key.encrypt(layout, np.array(targets))
    client = client_of(key, layout, np.array([[1]]))
    for queries in np.int16([[4096, 1]]), np.int16([[-32768, 0]]), np.int16([[1]]), np.ones((1, 2)):
        with pytest.raises(ValueError, match=r"[Qq]ueries"):
            ask(client, queries)


@seal
def test_no_mask_or_ciphertext_repeats(key):
    layout = Layout(2 * 2048, 2, 4, 2)
    targets, queries = np.zeros((layout.rows, 2), int), np.zeros((layout.rows, 4), np.int16)
    client = client_of(key, layout, targets)
    requests = [ask(client, queries) for _ in range(2)]
    for arrays in (
        [request.masks for request in requests],
        [request.words for request in requests],
        [key.encrypt(layout, targets) for _ in range(2)],
        [each.public_key[:3] for each in (key, ServerKey("run", 0))],
    ):
        assert len(np.unique(arrays)) == np.size(arrays)


@seal
def test_masks_cover_the_whole_modulus(key):
    client = client_of(key, Layout(1, 8192, 1, 1), np.zeros((1, 8192), int))
    masks = ask(client, np.zeros((1, 1), np.int16)).masks.ravel()
    shares = [((masks >> np.uint64(bit)) & np.uint64(1)).mean() for bit in range(47)]
    assert shares == pytest.approx([0.5] * 46 + [0], abs=0.05)


def test_the_second_half_of_the_key_comes_from_the_run_and_the_key_number():
    stream = hashlib.shake_256(b"dpzv sealed public key 1\2\0\0\0\0\0\0\0run").digest(64 * DEGREE)
    first = int.from_bytes(stream[32 * DEGREE :][:8] + stream[:8], "little") % PRIMES[0]
    assert int(bfv.pinned_half("run", 2)[0, 0]) == first


@seal
@pytest.mark.parametrize(("run", "number"), [("run", 1), ("another", 0)])
def test_a_key_works_only_with_its_pinned_half(key, run, number):
    layout = Layout(5, 4, 1, 1)
    queries, targets = random_case(layout)
    client = EncryptedTargets(layout, run, number, key.public_key, key.encrypt(layout, targets))
    request = ask(client, queries)
    sums = unmask(key.answer(layout, request.words, mechanism()), request.masks)
    assert (sums * SUM_SCALE != queries.astype(np.int64).T @ targets).all()


def spoilt(words, bound):
    """Arrays that are each wrong in one way. `bound` is the modulus of the last word."""
    yield from (words[:-1], words[..., :-1], words.ravel(), words[None], words.astype(np.int64))
    for value in bound, 2**64 - 1:
        copy = words.copy()
        copy.flat[-1] = value
        yield copy


@seal
def test_wrong_shapes_and_words_out_of_range_are_refused(key):
    layout = Layout(5, 2, 3, 2)
    queries, plain = random_case(layout)
    public, targets = key.public_key, key.encrypt(layout, plain)
    request = ask(EncryptedTargets(layout, "run", 0, public, targets), queries)
    answer = key.answer(layout, request.words, mechanism())
    for name, words, bound, use in [
        ("key", public, PRIMES[3], lambda w: EncryptedTargets(layout, "run", 0, w, targets)),
        ("targets", targets, PRIMES[2], lambda w: EncryptedTargets(layout, "run", 0, public, w)),
        ("request", request.words, PRIMES[0], lambda w: check_request(layout, w)),
        ("request", request.words, PRIMES[0], lambda w: key.answer(layout, w, mechanism())),
        ("answer", answer, PLAIN_MODULUS, lambda w: unmask(w, request.masks)),
    ]:
        for bad in spoilt(words, bound):
            with pytest.raises(MalformedWords, match=f"{name} must"):
                use(bad)


@seal
@pytest.mark.parametrize("word", [0, 1, PRIMES[0] // 2, PRIMES[0] - 1])
def test_any_request_in_range_is_answered(key, word):
    layout = Layout(5, 2, 3, 2)
    answer = key.answer(layout, np.full(layout.request_shape, word, np.uint64), mechanism(1.0))
    assert answer.shape == (3, 2)
    assert answer.max() < PLAIN_MODULUS


@seal
def test_degenerate_keys_and_targets_are_refused_before_any_query(key):
    layout = Layout(5, 1, 1, 1)
    targets = key.encrypt(layout, np.ones((5, 1), int))
    holed = targets.copy()
    holed[0, 1, 2, 77] = 0
    for words in (key.public_key * 0, targets), *((key.public_key, t) for t in (holed, holed * 0)):
        with pytest.raises(MalformedWords, match="zero"):
            EncryptedTargets(layout, "run", 0, *words)


@seal
def test_targets_made_to_cancel_neither_raise_nor_show_in_the_request(key):
    layout = Layout(2 * DEGREE, 1, 1, 1)
    targets = np.ones(layout.targets_shape, np.uint64)
    targets[1] = moduli(3) - targets[0]
    client = EncryptedTargets(layout, "run", 0, key.public_key, targets)
    for value in 0, 1, 4096:
        words = ask(client, np.full((layout.rows, 1), value, np.int16)).words
        assert stats.kstest(words.ravel() / PRIMES[0], "uniform").pvalue > 1e-9


def test_directions_share_a_ciphertext_only_where_that_saves_bytes():
    cases = (26_000, 1, 300), (54_000, 10, 1000), (54_000, 10, 128), (100, 1, 1), (2, 4096, 99)
    assert [choose_layout(*case).group for case in cases] == [4, 2, 1, 1, 2]
    assert choose_layout(500_001, 1, 10**5).group == 1  # the bound on a leak forbids it


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ((2**23, 1, 1), "fewer rows"),
        ((2**23 - 9, 1, 1, 1.0), "fewer rows"),
        ((10, 1, 1, 1e6), "Raise ε"),
        ((10, 1, 1, math.nan), "overflow"),
        ((10, 8193, 1), "at most 8,192 classes"),
        ((40_000, 1000, 1), "at most 32,768 rows"),
        ((0, 1, 1), "at least one row"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(case, words):
    with pytest.raises(InputError, match=words):
        choose_layout(*case)


def test_without_seal_the_other_channel_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "seal", None)
    with pytest.raises(InputError, match=r'sealed\.labels = "randomised"'):
        bfv.require_seal()
