"""A private certificate authority for one federation."""

import datetime
import ipaddress
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from dpzv import storage
from dpzv.config.schema import SERVER, check_client_names
from dpzv.errors import InputError
from dpzv.transport.tls import AUTHORITY_FILE, CHAIN_FILE, KEY_FILE

_PEM = serialization.Encoding.PEM
_HOST = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,252})")


def issue(out: Path, hosts: Sequence[str], clients: Sequence[str], days: int = 365) -> list[Path]:
    """Write one folder for each party.

    The authority's key is never stored, so nobody can add a party to the federation later.
    """
    try:
        check_client_names(clients)
    except ValueError as error:
        raise InputError(str(error)) from None
    alternatives = [_host_name(host) for host in hosts]
    folders = {name: out / name for name in (SERVER, *clients)}
    for folder in folders.values():
        if folder.exists():
            raise InputError(
                f"{folder} exists, and keys are never overwritten. Choose a new --out."
            )
    signer = ec.generate_private_key(ec.SECP256R1())
    issuer = _name(f"dpzv authority {secrets.token_hex(4)}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = (
        _builder(issuer, issuer, signer, days)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)  # signs certificates and revocation lists only
        .sign(signer, hashes.SHA256())
    )
    for name, folder in folders.items():
        key = ec.generate_private_key(ec.SECP256R1())
        # Each certificate serves one role, so that a client cannot pose as the server.
        role = (
            ExtendedKeyUsageOID.SERVER_AUTH if name == SERVER else ExtendedKeyUsageOID.CLIENT_AUTH
        )
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        builder = (
            _builder(_name(name), issuer, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([role]), critical=False)
            .add_extension(issuer_key, critical=False)
        )
        if name == SERVER:
            builder = builder.add_extension(x509.SubjectAlternativeName(alternatives), False)
        with storage.writing(folder):
            folder.mkdir(mode=0o700, parents=True)
        certificate = builder.sign(signer, hashes.SHA256())
        storage.write_bytes(folder / AUTHORITY_FILE, authority.public_bytes(_PEM), 0o644)
        storage.write_bytes(folder / CHAIN_FILE, certificate.public_bytes(_PEM), 0o644)
        form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        storage.write_bytes(folder / KEY_FILE, key.private_bytes(_PEM, form, plain), 0o600)
    return list(folders.values())


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _HOST.fullmatch(host):
            raise InputError(
                f"--server {host!r} must be a host name or an IP address, without a port"
            ) from None
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(hours=1),  # clocks differ
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
