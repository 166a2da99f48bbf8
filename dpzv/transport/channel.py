"""What both ends of a gRPC link share: addresses and options."""

import ipaddress
import os
from typing import NamedTuple

from dpzv.errors import InputError

# gRPC's core reads this when it is imported. Its own logs would bury the diagnosis that we give.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

NAME_KEY = "dpzv-client"
NOTICES_KEY = "dpzv-notices"  # set by a client that understands `codec.WAIT_NOTICE`

_PING_SECONDS, _PONG_SECONDS = 10, 20
DEAD_LINK_SECONDS = _PING_SECONDS + _PONG_SECONDS

# Pings come from gRPC's own threads, so a long step does not look like a dead peer.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * _PONG_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * _PONG_SECONDS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65_535:
            raise InputError(f"{text!r} is not an address. Write HOST:PORT, as in 127.0.0.1:7443.")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
