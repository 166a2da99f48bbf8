"""The BFV parameters, and arrays to and from the objects of Microsoft SEAL.

Only arrays cross the wire. The headers that SEAL parses are written here, never by a peer.
"""

import functools
import hashlib
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpzv.errors import InputError

Words = NDArray[np.uint64]
Ciphertext = Any  # SEAL's classes have no names here, because it is imported only when used
Plaintext = Any

DEGREE = 8192  # N, the coefficients of a polynomial
PLAIN_MODULUS = 1 << 46  # t
# A key has residues for all four primes, a ciphertext for three, and a request for the first.
PRIMES = (1152921504606683137, 1152921504606748673, 1152921504606830593, 1073692673)
KEY_PRIMES, DATA_PRIMES, REQUEST_PRIMES = 4, 3, 1

_HEADER_BYTES = 16
_PLAIN_HEADER_BYTES = 2 * _HEADER_BYTES + 7 * 8


def require_seal() -> Any:
    """The `seal` module, or an error that says what to do without it."""
    try:
        import seal
    except ImportError as error:
        raise InputError(
            'sealed.labels = "encrypted" needs the package seal-python, which cannot be imported '
            f"({error}). It has wheels for Python 3.11 to 3.14 on x86-64 Linux, x86-64 Windows "
            'and Apple silicon. Install it, or set sealed.labels = "randomised", which works '
            "everywhere."
        ) from error
    return seal


def moduli(primes: int) -> Words:
    """[primes, 1]: the bound on each row of a polynomial's residues."""
    return np.array(PRIMES[:primes], np.uint64)[:, None]


def pinned_half(run_id: str, key_number: int) -> Words:
    """[4, N]: the public key's second half in NTT form, which the server may not choose."""
    seed = b"dpzv sealed public key 1" + struct.pack("<Q", key_number) + run_id.encode()
    stream = hashlib.shake_256(seed).digest(16 * KEY_PRIMES * DEGREE)
    # 128 bits a residue, so that the reduction's bias is below 2^-68.
    high, low = np.frombuffer(stream, "<u8").reshape(2, KEY_PRIMES, DEGREE).astype(object)
    residues: Words = (((high << 64) + low) % moduli(KEY_PRIMES).astype(object)).astype(np.uint64)
    return residues


class Scheme:
    """SEAL's context for these parameters. The byte layouts are those of seal-python 4.4."""

    def __init__(self) -> None:
        self.seal = seal = require_seal()
        parameters = seal.EncryptionParameters(seal.scheme_type.bfv)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus([seal.Modulus(prime) for prime in PRIMES])
        parameters.set_plain_modulus(PLAIN_MODULUS)
        # SEAL builds nothing on parameters that fail its check of this security level.
        self.context = context = seal.SEALContext(parameters, True, seal.sec_level_type.tc128)
        self.evaluator = seal.Evaluator(context)
        self.levels = {
            KEY_PRIMES: context.key_context_data().parms_id(),
            DATA_PRIMES: context.first_parms_id(),
            REQUEST_PRIMES: context.last_parms_id(),
        }
        self._uncompressed = seal.compr_mode_type.none
        self._magic: bytes = seal.Plaintext().to_bytes(self._uncompressed)[:8]

    def plaintext(self, coefficients: NDArray[np.int64]) -> Plaintext:
        """[N] integers of either sign, taken modulo t."""
        fields = struct.pack("<5Qd", 0, 0, 0, 0, DEGREE, 1.0)  # no level, the length, the scale
        plaintext = self.seal.Plaintext()
        plaintext.load_bytes(self.context, self._bytes(fields, coefficients & (PLAIN_MODULUS - 1)))
        return plaintext

    def coefficients(self, plaintext: Plaintext) -> Words:
        """[N] words below t."""
        stored = plaintext.to_bytes(self._uncompressed)
        leading = np.frombuffer(stored, "<u8", offset=_PLAIN_HEADER_BYTES)
        return np.pad(leading, (0, DEGREE - len(leading)))  # SEAL drops trailing zeros

    def ciphertext(self, words: Words, *, ntt: bool = False) -> Ciphertext:
        """From [2, primes, N] residues."""
        ciphertext = self.seal.Ciphertext()
        ciphertext.load_bytes(self.context, self._pair_bytes(words, ntt))
        return ciphertext

    def public_key(self, words: Words) -> Any:
        """From [2, 4, N] residues in NTT form."""
        return self.context.from_public_str(self._pair_bytes(words, ntt=True))

    def words(self, stored: Any, primes: int, polynomials: int = 2) -> Words:
        """The [polynomials, primes, N] residues of a ciphertext or a key."""
        data = stored.to_string()
        offset = len(data) - 8 * polynomials * primes * DEGREE
        return np.frombuffer(data, "<u8", offset=offset).reshape(polynomials, primes, DEGREE)

    def _pair_bytes(self, words: Words, ntt: bool) -> bytes:
        primes = words.shape[1]
        # The level, the form, the three dimensions, the scale and the correction factor.
        fields = struct.pack("<4Q?3QdQ", *self.levels[primes], ntt, 2, DEGREE, primes, 1.0, 1)
        return self._bytes(fields, words)

    def _bytes(self, fields: bytes, words: NDArray[np.integer[Any]]) -> bytes:
        """An object is a header, its fields and an array, which has a header and a length."""
        array_bytes = _HEADER_BYTES + 8 + words.nbytes
        outer = self._magic + struct.pack("<Q", _HEADER_BYTES + len(fields) + array_bytes)
        inner = self._magic + struct.pack("<2Q", array_bytes, words.size)
        return b"".join([outer, fields, inner, np.ascontiguousarray(words).data])


@functools.cache
def scheme() -> Scheme:
    return Scheme()
