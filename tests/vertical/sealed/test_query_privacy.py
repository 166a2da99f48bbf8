"""A request equals a simulation that never sees the queries, and only with all its steps.

The simulator has the secret key, the masked sums and a second polynomial. A request tells the
server nothing if the simulator reproduces it from these, and the last two are themselves random.
"""

import numpy as np
import pytest
from scipy import stats

from dpzv.privacy.randomness import SecretRandom
from dpzv.vertical.sealed.bfv import DEGREE, PLAIN_MODULUS, PRIMES, moduli, scheme
from dpzv.vertical.sealed.packing import Layout
from dpzv.vertical.sealed.queries import quantise_queries
from dpzv.vertical.sealed.sums import EncryptedTargets, ServerKey

pytestmark = pytest.mark.seal


class WithoutStep2(EncryptedTargets):
    """It adds the masks under a fixed second polynomial, and not under a fresh encryption."""

    def _encrypt_masks(self, masks):
        bfv = scheme()
        masked = bfv.ciphertext(self.known_zero)
        return bfv.evaluator.add_plain(masked, bfv.plaintext(self._layout.pack_outputs(masks)))


class WithoutStep3(EncryptedTargets):
    def _switch_down(self, total):
        return scheme().words(total, 3)


class WithoutStep4(EncryptedTargets):
    def _select(self, pair):
        return np.concatenate([pair[1], pair[0]], axis=None)


def secret_of(key):
    """Decrypting (0, q₀/t) gives the secret polynomial."""
    bfv, pair = scheme(), np.zeros((2, 1, DEGREE), np.uint64)
    pair[1, 0, 0] = PRIMES[0] // PLAIN_MODULUS
    secret = bfv.coefficients(key._decryptor.decrypt(bfv.ciphertext(pair))).astype(np.int64)
    assert set(secret.tolist()) == {0, 1, PLAIN_MODULUS - 1}
    return secret


def noise_free(secret, second, message):
    """The ciphertext (⌊q·message/t⌉ − second·secret, second)."""
    bfv = scheme()
    twice = bfv.ciphertext(np.stack([second, second]))
    product = bfv.words(bfv.evaluator.multiply_plain(twice, bfv.plaintext(secret)), 3)[0]
    zero = bfv.ciphertext(np.stack([(moduli(3) - product) % moduli(3), second]))
    return bfv.evaluator.add_plain(zero, bfv.plaintext(message))


def observed(client, queries):
    """A request, and each of its ciphertexts as it was before step 3."""
    totals, switch_down = [], client._switch_down
    client._switch_down = lambda total: totals.append(total) or switch_down(total)
    steps = client.request(queries.__getitem__, SecretRandom())
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        del client._switch_down
        return stop.value, totals


def leaks(kind, layout):
    """The ways in which a server could tell this kind of client from the simulator."""
    bfv, rng, key = scheme(), np.random.default_rng(0), ServerKey("run", 0)
    targets = rng.integers(-1024, 1025, (layout.rows, layout.columns))
    queries = quantise_queries(rng.standard_normal((layout.rows, layout.directions)))
    client = kind(layout, "run", 0, key.public_key, key.encrypt(layout, targets))
    client.known_zero = bfv.words(
        key._encryptor.encrypt_symmetric(bfv.plaintext(np.zeros(DEGREE, int))), 3
    )
    request, totals = observed(client, queries)
    found, secret = set(), secret_of(key)

    sums = queries.astype(np.int64).T @ targets
    masked = ((sums + request.masks.astype(np.int64)) % PLAIN_MODULUS).reshape(layout.groups, -1)
    for sent, total, values in zip(request.words, totals, masked, strict=True):
        # Every variant still decrypts to the right sums, so no test of those would notice.
        decrypted = bfv.coefficients(key._decryptor.decrypt(total))[layout.outputs]
        assert decrypted.tolist() == values.tolist()
        simulated = noise_free(secret, bfv.words(total, 3)[1], layout.pack_outputs(values))
        if not np.array_equal(sent, client._select(client._switch_down(simulated))):
            found.add("first polynomial")

    # A server that has guessed the queries makes a request of its own, and takes the difference.
    guessed, _ = observed(client, queries)
    difference = (request.words + np.uint64(PRIMES[0]) - guessed.words)[:, :DEGREE] % PRIMES[0]
    if stats.kstest(difference.ravel() / PRIMES[0], "uniform").pvalue < 1e-9:
        found.add("second polynomial")
    return found


@pytest.mark.parametrize("layout", [Layout(500, 100, 3, 1), Layout(2000, 10, 8, 4)], ids=str)
def test_a_request_equals_its_simulation(layout):
    assert leaks(EncryptedTargets, layout) == set()


@pytest.mark.parametrize(
    ("kind", "leak"),
    [
        (WithoutStep2, "second polynomial"),
        (WithoutStep3, "first polynomial"),
        (WithoutStep4, "first polynomial"),
    ],
)
def test_the_simulation_fails_without_any_one_step(kind, leak):
    assert leaks(kind, Layout(500, 10, 4, 2)) == {leak}
