"""The keys of the run config, which set up the server, and of each client's node config."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dpzv.config import Config, build_config, load_config, parse_settings
from dpzv.config.loading import flatten, overridden, validate
from dpzv.config.methods import SEALED, is_external
from dpzv.config.schema import BuiltInMethod, Sealed, Section
from dpzv.errors import InputError
from dpzv.flower.shared_config import accept
from dpzv.transport.channel import Address
from dpzv.transport.tls import Identity
from dpzv.vertical.deployment import Endpoint, require_client, require_clients

_NODE_PREFIX = "dpzv."  # a SuperNode's config also serves other apps

Seconds = Annotated[float, Field(gt=0, le=1e6)]


class _PartyKeys(Section):
    out: str
    certs: str | None = None
    insecure: bool = False

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if (self.certs is not None) == self.insecure:
            raise ValueError("set either certs (see `dpzv certs`) or insecure=true, but not both")
        return self

    @property
    def folder(self) -> Path:
        return _path(self.out)

    def _endpoint(self, address: str, client: str | None) -> Endpoint:
        identity = Identity.load(_path(self.certs), client) if self.certs else None
        return Endpoint(Address.parse(address), identity)


class RunKeys(_PartyKeys):
    """Only the ServerApp reads these."""

    config: str
    listen: str
    set: str = ""
    resume: bool = False
    wait: Seconds = 900.0

    @classmethod
    def parse(cls, run_config: Mapping[str, object]) -> "RunKeys":
        return validate(cls, _given(cls, run_config, "the run config", ""), "the run config")

    def endpoint(self) -> Endpoint:
        endpoint = self._endpoint(self.listen, None)
        if endpoint.address.port == 0:
            raise InputError("the run config: listen needs the port that the clients dial, not 0")
        return endpoint

    def load(self) -> Config:
        try:
            pairs = shlex.split(self.set)
        except ValueError as error:
            raise InputError(f"the run config: cannot split set into pairs: {error}") from None
        config = load_config(_path(self.config), parse_settings(pairs))
        require_clients(config)
        if is_external(config.method):
            raise InputError(
                "over Flower the server may name built-in methods only. For a method of your own, "
                "use `dpzv server` and `dpzv client`."
            )
        return config


class NodeKeys(_PartyKeys):
    """All that a client opens, writes, dials or trusts is named here."""

    name: str
    server: str
    config: str | None = None
    data: str | None = None
    id: str | None = None
    matching: Literal["psi", "plain"] | None = None
    timeout: Seconds | None = None
    method: BuiltInMethod | None = None
    sealed: Sealed = Sealed()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.config is None) == (self.data is None):
            raise ValueError("set either data (a table) or config (a dpzv config), but not both")
        if self.config and (self.id or self.matching or self.timeout):
            raise ValueError("id, matching and timeout go with data. State them in the config file")
        if self.config and self._demands():
            raise ValueError("method and sealed.* go with data. State them in the config file")
        if self.sealed != Sealed() and self.method != SEALED:
            raise ValueError(f'sealed.* holds only with {_NODE_PREFIX}method = "sealed". Set it')
        return self

    def _demands(self) -> dict[str, object]:
        return flatten(self.model_dump(include={"method", "sealed"}, exclude_none=True))

    @classmethod
    def parse(cls, node_config: Mapping[str, object]) -> "NodeKeys":
        ours = {
            key.removeprefix(_NODE_PREFIX): value
            for key, value in node_config.items()
            if key.startswith(_NODE_PREFIX)
        }
        given = _given(cls, ours, "the node config", _NODE_PREFIX)
        return validate(cls, overridden({}, given), f"the node config's {_NODE_PREFIX}* keys")

    def endpoint(self) -> Endpoint:
        return self._endpoint(self.server, self.name)

    def load(self, offered: Mapping[str, object]) -> Config:
        """A node with a config of its own takes nothing from the server's `offered` settings."""
        if self.config is not None:
            config = load_config(_path(self.config))
            require_client(config, self.name)
            return config
        own = {
            "clients": {self.name: {"data": self.data, "id": self.id or "id"}},
            "data": {"matching": self.matching or "psi"},
            "network": {"timeout": self.timeout} if self.timeout else {},
        }
        settings = accept(offered, self._demands())
        return build_config(own, settings, "the node config with the run's settings")


def _given(
    schema: type[Section], keys: Mapping[str, object], origin: str, prefix: str
) -> dict[str, object]:
    """Flower's configs have no null, so the empty string stands for a key that is not set."""
    given = {key: value for key, value in keys.items() if value != ""}
    required = (key for key, field in schema.model_fields.items() if field.is_required())
    if missing := [prefix + key for key in required if key not in given]:
        raise InputError(f"{origin} must set {', '.join(missing)}")
    return given


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()
