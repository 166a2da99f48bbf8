"""Qᵀ·targets under encryption: the client holds Q, and the server the targets and the key.

The server decrypts only masked sums, and the client gets them back only with noise. A request
is made in four steps, of which the last three hide Q from the holder of the key:

1. multiply each block of encrypted targets with the queries, and add the products;
2. add a public-key encryption of fresh masks, which makes the second polynomial pseudorandom;
3. then switch down to one prime, which rounds away the encryption noise that Q has shaped;
4. send only those coefficients of the first polynomial that hold the masked sums.

Steps 2 to 4 take the place of noise flooding (IACR ePrint 2020/685). Decryption works without
them, so only the simulation in the tests notices when one is missing.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.vertical.sealed.bfv import (
    DATA_PRIMES,
    DEGREE,
    KEY_PRIMES,
    PLAIN_MODULUS,
    PRIMES,
    REQUEST_PRIMES,
    Ciphertext,
    Words,
    moduli,
    pinned_half,
    scheme,
)
from dpzv.vertical.sealed.packing import (
    QUERY_SCALE,
    SUM_SCALE,
    TARGET_SCALE,
    Layout,
    MalformedWords,
)

# Rows of Q as [rows, directions] int16, such as `matrix.__getitem__`. Each is read once, in order.
QueryRows = Callable[[slice], NDArray[np.int16]]

# Work is counted in products of a block and a group, of about half a millisecond each.
_MASK_WORK, _SWITCH_WORK, _WORK_PER_REPORT = 8, 2, 1000


class ServerKey:
    """The server's side. The secret key is never stored: a restart makes one of a new number."""

    def __init__(self, run_id: str, key_number: int) -> None:
        self._scheme = bfv = scheme()
        keys = bfv.seal.KeyGenerator(bfv.context)
        secret = keys.secret_key()
        self._encryptor = bfv.seal.Encryptor(bfv.context, secret)
        self._decryptor = bfv.seal.Decryptor(bfv.context, secret)
        # SEAL's key is b₀ = −(a₀·s + e). So b₀ + (a₀ − a)·s is the key for the pinned a. In NTT
        # form, polynomials multiply word by word.
        b0, a0 = bfv.words(keys.create_public_key(), KEY_PRIMES).astype(object)
        (s,) = bfv.words(secret, KEY_PRIMES, polynomials=1).astype(object)
        b = b0 + (a0 - pinned_half(run_id, key_number).astype(object)) * s
        self.public_key: Words = (b % moduli(KEY_PRIMES).astype(object)).astype(np.uint64)

    def encrypt(self, layout: Layout, targets: NDArray[np.integer[Any]]) -> Words:
        """[rows, columns] integers within ±TARGET_SCALE to ciphertexts in NTT form."""
        if targets.shape != (layout.rows, layout.columns) or targets.dtype.kind != "i":
            raise ValueError(f"Targets must be [{layout.rows}, {layout.columns}] signed integers.")
        if targets.min() < -TARGET_SCALE or targets.max() > TARGET_SCALE:
            raise ValueError(f"Targets must lie within ±{TARGET_SCALE}, or the sums may overflow.")
        bfv = self._scheme
        words = np.empty(layout.targets_shape, np.uint64)
        for index in range(layout.blocks):
            packed = layout.pack_targets(targets[layout.block(index)].astype(np.int64))
            ciphertext = self._encryptor.encrypt_symmetric(bfv.plaintext(packed))
            bfv.evaluator.transform_to_ntt_inplace(ciphertext)
            words[index] = bfv.words(ciphertext, DATA_PRIMES)
        return words

    def answer(self, layout: Layout, request: Words, mechanism: GaussianMechanism) -> Words:
        """One Gaussian release: the [directions, columns] masked sums with noise, modulo t.

        It cannot fail on a request that has passed `check_request`. A refusal that depended on
        a decrypted value would tell the client about the key.
        """
        return mechanism.masked_sums(self._decrypt(layout, request), SUM_SCALE, PLAIN_MODULUS)

    def _decrypt(self, layout: Layout, request: Words) -> Words:
        check_request(layout, request)
        bfv, outputs = self._scheme, layout.outputs
        pair = np.zeros((2, REQUEST_PRIMES, DEGREE), np.uint64)
        masked = []
        for words in request:
            pair[1, 0], pair[0, 0, outputs] = words[:DEGREE], words[DEGREE:]
            masked.append(bfv.coefficients(self._decryptor.decrypt(bfv.ciphertext(pair)))[outputs])
        return np.stack(masked).reshape(-1, layout.columns)[: layout.directions]


def check_request(layout: Layout, request: Words) -> None:
    """Raises `MalformedWords`. It needs no key, so it can come before the budget is charged."""
    _check("The request", request, layout.request_shape, PRIMES[0])


@dataclass(frozen=True)
class Request:
    words: Words  # for the server
    masks: Words  # [directions, columns]: the client's secret, which opens this one answer


class EncryptedTargets:
    """The client's side. Every refusal of the server's words comes here, before Q is read."""

    def __init__(
        self, layout: Layout, run_id: str, key_number: int, public_key: Words, targets: Words
    ) -> None:
        _check("The public key", public_key, layout.key_shape, moduli(KEY_PRIMES))
        _check("The encrypted targets", targets, layout.targets_shape, moduli(DATA_PRIMES))
        # SEAL raises when a result's second polynomial is zero. With zeros among these words, a
        # server could make that happen for some queries only. An honest word is zero with
        # probability 2^-60, except under the key's small last prime.
        if not public_key[:DATA_PRIMES].all():
            raise MalformedWords("The public key must be random, but some words are zero.")
        if not targets.all():
            raise MalformedWords("The encrypted targets must be random, but some words are zero.")
        self._layout, self._targets = layout, targets
        self._scheme = bfv = scheme()
        key = bfv.public_key(np.stack([public_key, pinned_half(run_id, key_number)]))
        self._encryptor = bfv.seal.Encryptor(bfv.context, key)

    def request(self, queries: QueryRows, random: SecretRandom) -> Generator[float, None, Request]:
        """Yields the share of the work that is done, about twice a second, and returns a request.

        It holds one block of Q at a time, and 0.4 MB for each group of directions.
        """
        layout = self._layout
        draws = random.words(layout.groups * len(layout.outputs))
        masks = draws.reshape(layout.groups, -1) % np.uint64(PLAIN_MODULUS)
        words: list[Words] = []
        total = layout.groups * (_MASK_WORK + layout.blocks + _SWITCH_WORK)
        done = reported = 0
        for work in self._compute(queries, masks, words):
            done += work
            if done - reported >= _WORK_PER_REPORT or done == total:
                reported = done
                yield done / total
        return Request(np.stack(words), masks.reshape(-1, layout.columns)[: layout.directions])

    def _compute(
        self, queries: QueryRows, masks: Words, words: list[Words]
    ) -> Generator[int, None, None]:
        """Appends each group's part of the request to `words`, and yields work as it is done."""
        layout, bfv = self._layout, self._scheme
        evaluator = bfv.evaluator
        # Each total starts from step 2. Products that a server has made to cancel then never
        # leave a zero, on which SEAL would raise.
        totals = []
        for group_masks in masks:
            totals.append(evaluator.transform_to_ntt(self._encrypt_masks(group_masks)))
            yield _MASK_WORK
        for index in range(layout.blocks):
            targets = bfv.ciphertext(self._targets[index], ntt=True)
            block = _read_block(queries, layout.block(index), layout.directions)
            for first, total in zip(range(0, layout.directions, layout.group), totals, strict=True):
                group = block[:, first : first + layout.group]
                if group.any():  # SEAL refuses to multiply with zero
                    factor = bfv.plaintext(layout.pack_queries(group))
                    evaluator.transform_to_ntt_inplace(factor, bfv.levels[DATA_PRIMES])
                    evaluator.add_inplace(total, evaluator.multiply_plain(targets, factor))
                yield 1
        for total in totals:
            evaluator.transform_from_ntt_inplace(total)
            words.append(self._select(self._switch_down(total)))
            yield _SWITCH_WORK

    def _encrypt_masks(self, masks: Words) -> Ciphertext:
        """Step 2."""
        return self._encryptor.encrypt(self._scheme.plaintext(self._layout.pack_outputs(masks)))

    def _switch_down(self, total: Ciphertext) -> Words:
        """Step 3, to [2, 1, N]."""
        bfv = self._scheme
        switched = bfv.evaluator.mod_switch_to(total, bfv.levels[REQUEST_PRIMES])
        return bfv.words(switched, REQUEST_PRIMES)

    def _select(self, pair: Words) -> Words:
        """Step 4."""
        return np.concatenate([pair[1], pair[0][:, self._layout.outputs]], axis=None)


def unmask(answer: Words, masks: Words) -> NDArray[np.float64]:
    """The [directions, columns] noisy sums, in real units."""
    _check("The answer", answer, masks.shape, PLAIN_MODULUS)
    half = PLAIN_MODULUS // 2
    sums = (answer.astype(np.int64) - masks.astype(np.int64) + half) % PLAIN_MODULUS - half
    return sums / SUM_SCALE


def _read_block(queries: QueryRows, rows: slice, directions: int) -> NDArray[np.int16]:
    block = queries(rows)
    if block.shape != (rows.stop - rows.start, directions) or block.dtype != np.int16:
        raise ValueError(f"Queries must be int16, with {directions} directions for every row.")
    # The sensitivity of the sums, and so the labels' privacy, rests on this bound.
    if np.einsum("ij,ij->i", block, block, dtype=np.int64).max() > QUERY_SCALE**2:
        raise ValueError(f"A row of the queries has a norm above {QUERY_SCALE}.")
    return np.asfortranarray(block)  # it is read a direction at a time


def _check(name: str, words: Words, shape: tuple[int, ...], bound: int | Words) -> None:
    if words.dtype != np.uint64 or words.shape != shape:
        raise MalformedWords(
            f"{name} must be uint64 of shape {list(shape)}, "
            f"not {words.dtype} of shape {list(words.shape)}."
        )
    if (words.max(axis=-1, keepdims=True) >= bound).any():
        raise MalformedWords(f"{name} must have each word below its modulus.")
