"""A party's TLS identity, and finding out why a handshake fails."""

import datetime
import logging
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from dpzv.errors import InputError
from dpzv.transport.channel import Address

AUTHORITY_FILE, CHAIN_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
REQUEST_FILE = "request.pem"
_PROBE_SECONDS = 3.0
# OpenSSL's X509_V_ERR codes.
_OUT_OF_DATE, _WRONG_HOST = (9, 10), (62, 64)
_ROLES = {"server": ExtendedKeyUsageOID.SERVER_AUTH, "client": ExtendedKeyUsageOID.CLIENT_AUTH}


@dataclass(frozen=True)
class Identity:
    """PEM text: the authorities that a party trusts, its certificate chain, and its key."""

    folder: Path
    authority: bytes
    chain: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, folder: Path, client: str | None = None) -> "Identity":
        """Check all that can be checked alone, since this is the side that can mend it."""
        try:
            texts = [
                (folder / name).read_bytes() for name in (AUTHORITY_FILE, CHAIN_FILE, KEY_FILE)
            ]
        except OSError as error:
            if (folder / REQUEST_FILE).exists() and (folder / KEY_FILE).exists():
                raise InputError(
                    f"cannot read {error.filename}: {error.strerror}. Have {REQUEST_FILE} signed "
                    f"(`dpzv keys sign`), and put the {CHAIN_FILE} and {AUTHORITY_FILE} that come "
                    f"back into {folder}."
                ) from error
            raise InputError(
                f"cannot read {error.filename}: {error.strerror}. --certs must name one party's "
                f"folder, with {AUTHORITY_FILE}, {CHAIN_FILE} and {KEY_FILE}."
            ) from error
        identity = cls(folder, *texts)
        authorities = _certificates(identity.authority, folder / AUTHORITY_FILE)
        own = _certificates(identity.chain, folder / CHAIN_FILE)[0]
        try:
            key = serialization.load_pem_private_key(identity.key, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise InputError(
                f"{folder / KEY_FILE} is not an unencrypted PEM private key"
            ) from error
        if key.public_key() != own.public_key():
            raise InputError(f"{folder / KEY_FILE} is not the key of {folder / CHAIN_FILE}")
        if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            raise InputError(f"{folder / KEY_FILE} must be an RSA or ECDSA key, which gRPC needs")
        _require_current([own], folder / CHAIN_FILE)
        _require_current(authorities, folder / AUTHORITY_FILE)
        if client is not None and client not in identity.names:
            raise InputError(
                f"the certificate {folder / CHAIN_FILE} is for {identity.names}, not for the "
                f"client name {client!r}. Give this client's own folder to --certs."
            )
        _require_role(own, folder / CHAIN_FILE, "server" if client is None else "client")
        if (folder / KEY_FILE).stat().st_mode & 0o077:
            logging.getLogger(f"dpzv.{client or 'server'}").warning(
                "other users can reach the private key %s. Run chmod 600 on it.", folder / KEY_FILE
            )
        return identity

    @property
    def names(self) -> list[str]:
        return certificate_names(self.chain)


def certificate_names(pem: bytes) -> list[str]:
    """The common name and the alternative names of the first certificate."""
    certificate = x509.load_pem_x509_certificate(pem)
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    names = [str(attribute.value) for attribute in common]
    with suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names += others.get_values_for_type(x509.DNSName)
        names += map(str, others.get_values_for_type(x509.IPAddress))
    return list(dict.fromkeys(names))


def diagnose(address: Address, identity: Identity | None) -> str | None:
    """Why TLS keeps this client from its server, or None if TLS is not to blame.

    gRPC reports all such faults alike, so this repeats the handshake with Python's `ssl`.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if identity is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        try:
            context.load_verify_locations(identity.folder / AUTHORITY_FILE)
            context.load_cert_chain(identity.folder / CHAIN_FILE, identity.folder / KEY_FILE)
        except OSError:  # the files have gone since they were read
            return None
    rejected = (
        f"the server at {address} rejected this client's certificate. It must come from an "
        "authority that the server trusts, and be valid for client authentication."
        if identity
        else f"the server at {address} requires TLS. Give --certs in place of --insecure."
    )
    try:
        with (
            socket.create_connection(address, _PROBE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=address.host) as link,
        ):
            # Under TLS 1.3 a rejection comes after the handshake, in place of HTTP/2's first bytes.
            with suppress(ConnectionError, ssl.SSLError):
                if link.recv(1):
                    return None
            return rejected
    except ssl.SSLCertVerificationError as error:
        return _untrusted(address, error)
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") and identity:
            return (
                f"the server at {address} speaks plain text, not TLS. Start it with --certs, or "
                "give this client --insecure too."
            )
        return rejected if "ALERT" in (error.reason or "") else None
    except OSError:
        return None


def _untrusted(address: Address, error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _WRONG_HOST:
        return (
            f"the server's certificate is not for the host name {address.host!r}. Give --server a "
            "name that it lists, or have the server's certificate issued for this one."
        )
    if error.verify_code in _OUT_OF_DATE:
        return f"the server's certificate or its authority is out of date: {error.verify_message}"
    return (
        f"the server's certificate is not from the authority in this client's {AUTHORITY_FILE} "
        f"({error.verify_message}). All parties need certificates from one `dpzv certs` run, or "
        "each other's authority."
    )


def _require_current(certificates: list[x509.Certificate], path: Path) -> None:
    """At least one must be valid now."""
    now = datetime.datetime.now(datetime.UTC)
    if not any(c.not_valid_before_utc <= now <= c.not_valid_after_utc for c in certificates):
        start, end = certificates[0].not_valid_before_utc, certificates[0].not_valid_after_utc
        state = f"expired on {end:%F}" if now > end else f"is not valid before {start:%F %R} UTC"
        raise InputError(f"the certificate {path} {state}. Get a new one, or check the clock.")


def _require_role(certificate: x509.Certificate, path: Path, role: str) -> None:
    """A certificate that lists no uses is good for all."""
    with suppress(x509.ExtensionNotFound):
        uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if _ROLES[role] not in uses:
            raise InputError(
                f"the certificate {path} is not for a {role}: its extended key usage lacks "
                f"{role}Auth. Give this party's own folder to --certs."
            )


def _certificates(pem: bytes, path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError as error:
        raise InputError(f"{path} is not a PEM certificate") from error
