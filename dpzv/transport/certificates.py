"""A private certificate authority for one federation, and the certificates that it signs."""

import datetime
import ipaddress
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from dpzv import storage
from dpzv.config.schema import SERVER, check_client_names
from dpzv.errors import InputError
from dpzv.transport.tls import AUTHORITY_FILE, CHAIN_FILE, KEY_FILE

AUTHORITY_KEY_FILE = "ca-key.pem"
PEM = serialization.Encoding.PEM
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey

_HOST = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,252})")


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def new(cls, days: int) -> "Authority":
        key, name = new_key(), common_name(f"dpzv authority {secrets.token_hex(4)}")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(name, name, key.public_key(), _in(days))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)  # signs certificates and revocation lists only
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key)

    @classmethod
    def load(cls, folder: Path) -> "Authority":
        try:
            certificate = x509.load_pem_x509_certificate((folder / AUTHORITY_FILE).read_bytes())
            key = serialization.load_pem_private_key(
                (folder / AUTHORITY_KEY_FILE).read_bytes(), password=None
            )
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename}: {error.strerror}. --authority must name a folder "
                "that `dpzv keys authority` made. `dpzv certs` keeps no authority's key."
            ) from error
        except (ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise InputError(
                f"{AUTHORITY_FILE} or {AUTHORITY_KEY_FILE} in {folder} is damaged. Restore it."
            ) from error
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise InputError(
                f"{folder / AUTHORITY_KEY_FILE} is not the key that `dpzv keys authority` made "
                f"for {folder / AUTHORITY_FILE}"
            )
        if (end := certificate.not_valid_after_utc) < _in(0):
            raise InputError(f"the authority in {folder} expired on {end:%F}. Make a new one.")
        return cls(certificate, key)

    @property
    def fingerprint(self) -> str:
        """As `openssl x509 -fingerprint -sha256` shows it."""
        return self.certificate.fingerprint(hashes.SHA256()).hex(":").upper()

    def save(self, folder: Path) -> None:
        make_room(folder, (AUTHORITY_KEY_FILE, AUTHORITY_FILE))
        write_key(folder / AUTHORITY_KEY_FILE, self.key)
        storage.write_bytes(folder / AUTHORITY_FILE, self.certificate.public_bytes(PEM), 0o644)

    def certify(
        self, folder: Path, party: str, key: PublicKey, hosts: Sequence[x509.GeneralName], days: int
    ) -> x509.Certificate:
        """Write the two public files of a party's folder. Only the server's lists the `hosts`."""
        # Each certificate serves one role, so that a client cannot pose as the server.
        role = (
            ExtendedKeyUsageOID.SERVER_AUTH if party == SERVER else ExtendedKeyUsageOID.CLIENT_AUTH
        )
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        end = min(_in(days), self.certificate.not_valid_after_utc)
        builder = (
            _builder(common_name(party), self.certificate.subject, key, end)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([role]), critical=False)
            .add_extension(issuer_key, critical=False)
        )
        if party == SERVER:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        certificate = builder.sign(self.key, hashes.SHA256())
        make_room(folder, (AUTHORITY_FILE, CHAIN_FILE))
        storage.write_bytes(folder / AUTHORITY_FILE, self.certificate.public_bytes(PEM), 0o644)
        storage.write_bytes(folder / CHAIN_FILE, certificate.public_bytes(PEM), 0o644)
        return certificate


def issue(out: Path, hosts: Sequence[str], clients: Sequence[str], days: int = 365) -> list[Path]:
    """Write one folder for each party.

    The authority's key is never stored, so nobody can add a party to the federation later.
    """
    require_client_names(clients)
    alternatives = [host_name(host) for host in hosts]
    folders = {name: out / name for name in (SERVER, *clients)}
    for folder in folders.values():
        if folder.exists():
            raise InputError(
                f"{folder} exists, and keys are never overwritten. Choose a new --out."
            )
    authority = Authority.new(days)
    for name, folder in folders.items():
        key = new_key()
        authority.certify(folder, name, key.public_key(), alternatives, days)
        write_key(folder / KEY_FILE, key)
    return list(folders.values())


def require_client_names(names: Iterable[str]) -> None:
    try:
        check_client_names(names)
    except ValueError as error:
        raise InputError(str(error)) from None


def make_room(folder: Path, files: Iterable[str]) -> None:
    """Create `folder` if need be. It must hold none of these files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder")
    for name in files:
        if os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} exists, and keys and certificates are never overwritten. "
                "Choose a new --out."
            )
    with storage.writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    storage.write_bytes(path, key.private_bytes(PEM, form, plain), 0o600)


def common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _HOST.fullmatch(host):
            raise InputError(
                f"--server {host!r} must be a host name or an IP address, without a port"
            ) from None
        return x509.DNSName(host)


def _in(days: int) -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: PublicKey, end: datetime.datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_in(0) - datetime.timedelta(hours=1),  # clocks differ
        not_valid_after=end,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
