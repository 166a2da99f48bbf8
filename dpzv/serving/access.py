"""Who may ask for scores: the HTTP address, its TLS and its bearer token."""

import hmac
import logging
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from dpzv.errors import InputError
from dpzv.transport.channel import Address
from dpzv.transport.tls import CHAIN_FILE, KEY_FILE

log = logging.getLogger("dpzv.server")

TOKEN_VARIABLE = "DPZV_TOKEN"
_TOKEN = re.compile(rb"[!-~]{16,1024}")
_ORIGIN = re.compile(r"https?://\[?(.*?)\]?(?::[0-9]+)?")


@dataclass(frozen=True)
class Access:
    address: Address
    certs: Path | None = None  # the folder of the certificate and its key. None: plain HTTP.
    token: bytes | None = field(default=None, repr=False)

    @classmethod
    def choose(
        cls,
        address: Address,
        link_certs: Path | None,
        http_certs: Path | None,
        token_file: Path | None,
    ) -> "Access":
        """`link_certs` are the party's own, and None under --insecure."""
        token, exposed = _read_token(token_file), not address.is_loopback
        certs = http_certs or (link_certs if exposed else None)
        if exposed and link_certs and token is None:
            raise InputError(
                f"--serve {address} is not a loopback address, so it needs a bearer token. Put "
                f"one in ${TOKEN_VARIABLE}, or in a file that --token-file names."
            )
        if exposed and not (certs and token):
            risk = "read the requests and their scores" if token else "ask for scores"
            log.warning("under --insecure, others on the network of %s can %s", address, risk)
        if certs:
            _require_certificate(certs)
        return cls(address, certs, token)

    @property
    def scheme(self) -> str:
        return "https" if self.certs else "http"

    def admits(self, authorization: str, origin: str | None) -> bool:
        """From a request's headers of those names."""
        if self.token is not None:
            scheme, _, given = authorization.partition(" ")
            right = hmac.compare_digest(given.strip().encode(), self.token)
            return right and scheme.lower() == "bearer"
        if origin is None or not self.address.is_loopback:
            return True
        # Any web page that is open on this machine can reach loopback. Browsers say which it is.
        page = _ORIGIN.fullmatch(origin)
        return page is not None and Address(page[1], 0).is_loopback


def _read_token(file: Path | None) -> bytes | None:
    try:
        token = file.read_bytes() if file else os.environb.get(TOKEN_VARIABLE.encode())
    except OSError as error:
        raise InputError(f"cannot read --token-file {file}: {error.strerror}") from error
    if token is not None and not _TOKEN.fullmatch(token := token.strip()):
        raise InputError(
            f"the token in {file or '$' + TOKEN_VARIABLE} must be 16 to 1,024 ASCII characters "
            "without spaces. `openssl rand -hex 32` makes one."
        )
    return token


def _require_certificate(folder: Path) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:  # without a password, OpenSSL would ask for one at the terminal
        context.load_cert_chain(folder / CHAIN_FILE, folder / KEY_FILE, password="")
    except OSError as error:
        raise InputError(
            f"HTTPS needs a PEM certificate in {folder / CHAIN_FILE}, and its unencrypted key in "
            f"{folder / KEY_FILE}: {error.strerror}"
        ) from error
