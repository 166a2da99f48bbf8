"""A party makes its own key and a signing request. The authority checks that, and signs it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from dpzv import storage
from dpzv.config.schema import SERVER
from dpzv.errors import InputError
from dpzv.text import quote
from dpzv.transport.certificates import (
    PEM,
    Authority,
    PublicKey,
    common_name,
    host_name,
    make_room,
    new_key,
    require_client_names,
    write_key,
)
from dpzv.transport.tls import CHAIN_FILE, KEY_FILE, REQUEST_FILE

_LARGEST_FILE = 2**16
_RSA_BITS = range(2048, 8192 + 1)
_RSA_EXPONENTS = range(65537, 2**32)
_CURVES = (ec.SECP256R1, ec.SECP384R1)  # those that gRPC's TLS verifies
_MALFORMED = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class _Refused(Exception):
    """Its text follows the request's path in a sentence."""


def make_request(folder: Path, party: str) -> str:
    """Write a new key and its request. Returns the key's fingerprint."""
    require_client_names({party} - {SERVER})
    make_room(folder, (KEY_FILE, REQUEST_FILE, CHAIN_FILE))
    key = new_key()
    request = x509.CertificateSigningRequestBuilder(common_name(party)).sign(key, hashes.SHA256())
    write_key(folder / KEY_FILE, key)
    storage.write_bytes(folder / REQUEST_FILE, request.public_bytes(PEM), 0o644)
    return key_fingerprint(key.public_key())


def sign_request(
    path: Path,
    authority: Authority,
    party: str,
    hosts: Sequence[str],
    out: Path,
    days: int = 365,
    fingerprint: str | None = None,
) -> tuple[x509.Certificate, str]:
    """Write the certificate and the authority's in `out`. Returns it, and its key's fingerprint.

    Only the public key is taken from the request. The names and the role are the signer's word.
    """
    require_client_names({party} - {SERVER})
    if party == SERVER and not hosts:
        raise InputError("give --server HOST for each name or address that clients dial")
    if party != SERVER and hosts:
        raise InputError(f"--server is for the server's certificate, and --name is {party!r}")
    alternatives = [host_name(host) for host in hosts]
    try:
        key = _checked_key(_read(path), party, alternatives)
        if key == authority.key.public_key():
            raise _Refused("is for the authority's own key, and a party needs another")
        found = key_fingerprint(key)
        if fingerprint is not None and _digits(fingerprint) != _digits(found):
            raise _Refused(
                f"is for a key with the fingerprint {found}, which is not --fingerprint. Check "
                "for a slip. If there is none, this is not the request that the party made"
            )
    except _Refused as reason:
        raise InputError(f"{path} {reason}. Nothing was signed.") from None
    return authority.certify(out, party, key, alternatives, days), found


def key_fingerprint(key: PublicKey) -> str:
    """The SHA-256 of the key, as `openssl pkey -pubout -outform der` writes it."""
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    digest = hashlib.sha256(key.public_bytes(serialization.Encoding.DER, form)).digest()
    return digest.hex(":").upper()


def _digits(fingerprint: str) -> str:
    return "".join(fingerprint.replace(":", " ").split()).upper()


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise _Refused(f"cannot be read: {error.strerror}") from error
    if len(content) > _LARGEST_FILE:
        raise _Refused("is too large to be a signing request")
    if b"PRIVATE KEY-----" in content:
        raise _Refused(
            "holds a private key, which must never leave its owner. Ask for a new key, and for "
            f"its {REQUEST_FILE} alone"
        )
    if content.count(b"-----BEGIN") > 1:
        raise _Refused("holds several PEM blocks. Give one request at a time")
    return content


def _checked_key(pem: bytes, party: str, hosts: Sequence[x509.GeneralName]) -> PublicKey:
    try:
        request = x509.load_pem_x509_csr(pem)
        key, extensions = _strong(request.public_key()), list(request.extensions)
        names = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        signed = request.is_signature_valid
    except _MALFORMED as error:
        raise _Refused(
            f"is not a PEM signing request, or is damaged. `dpzv keys request` makes {REQUEST_FILE}"
        ) from error
    if not signed:
        raise _Refused("is not signed by its own key with SHA-2, so it may have been changed")
    if (asked := [str(name.value) for name in names]) != [party]:
        claimed = " and ".join(map(quote, asked[:3])) or "no party"
        raise _Refused(f"is in the name of {claimed}, but --name is {party!r}")
    for extension in extensions:
        _require_modest(extension.value, [x509.DNSName(party), *hosts])
    return key


def _strong(key: object) -> PublicKey:
    if isinstance(key, ec.EllipticCurvePublicKey):
        if isinstance(key.curve, _CURVES):
            return key
        found = f"a key on the curve {key.curve.name}"
    elif isinstance(key, rsa.RSAPublicKey):
        if key.key_size in _RSA_BITS and key.public_numbers().e in _RSA_EXPONENTS:
            return key
        found = f"an RSA key of {key.key_size:,} bits, with the exponent {key.public_numbers().e}"
    else:
        found = "a key that is neither ECDSA nor RSA"
    raise _Refused(
        f"has {found}. Use ECDSA on P-256 or P-384, or RSA of 2,048 to 8,192 bits with the "
        "exponent 65537"
    )


def _require_modest(extension: x509.ExtensionType, names: Sequence[x509.GeneralName]) -> None:
    """No extension is copied. Yet one who asks for more than a party gets should not be signed."""
    match extension:
        case (
            x509.BasicConstraints(ca=True)
            | x509.KeyUsage(key_cert_sign=True)
            | x509.KeyUsage(crl_sign=True)
        ):
            raise _Refused("asks to be an authority, which could vouch for any party")
        case x509.SubjectAlternativeName():
            for name in extension:
                if name not in names:
                    raise _Refused(
                        f"also asks for the name {quote(str(name.value))}, which neither --name "
                        "nor --server gives"
                    )
