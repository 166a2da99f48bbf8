"""Looking at the data and the plan without training, and so without spending any budget."""

import logging
from typing import Any

import numpy as np

from dpzv.config import SERVER, Config
from dpzv.data import encoding
from dpzv.data.holding import MAIN, Holding, Preprocessing
from dpzv.parties.client import Client
from dpzv.parties.guarantee import guarantee, measurements, reveals_columns
from dpzv.parties.head import build_head
from dpzv.parties.samples import SampleHolding
from dpzv.parties.server import Server
from dpzv.parties.terms import Offer, Terms
from dpzv.runtime import hosting
from dpzv.runtime.budget import require_room
from dpzv.runtime.client import make_client
from dpzv.runtime.deployment import Endpoint, require_client, require_clients
from dpzv.runtime.sources import Supplied, open_client, open_server
from dpzv.runtime.usage import party_device
from dpzv.transport.dialer import dial
from dpzv.transport.memory import exchange
from dpzv.transport.traffic import Traffic


def check_all(config: Config, supplied: Supplied) -> dict[str, Any]:
    """Every party in this process, up to the point where training would start."""
    server = _checking_server(config, supplied, local=True)
    clients = [make_client(config, n, supplied, True, None, dry=True) for n in config.client_names]
    exchange(server, clients, Traffic())
    findings = _server_findings(config, supplied, server)
    for client in clients:
        findings["parties"] |= _client_findings(client)["parties"]
    return findings


def check_alone(config: Config, party: str) -> dict[str, Any]:
    """One party's own file. Without the others there is no overlap and no plan."""
    if party == SERVER:
        holding = open_server(config, Supplied())[0]
    else:
        require_client(config, party)
        holding = open_client(config, party, Supplied(), dry=True)
    rows = np.flatnonzero([key.startswith(MAIN) for key in holding.keys])
    preprocessing = holding.fit(rows)
    holding.encode(preprocessing, np.arange(len(holding.keys)))
    for notice in holding.notices:
        logging.getLogger(f"dpzv.{party}").warning("%s", notice)
    return {"parties": {party: _columns(holding, preprocessing)}}


def check_as_server(config: Config, endpoint: Endpoint) -> dict[str, Any]:
    server = _checking_server(config, Supplied(), local=False)
    names = config.client_names
    with hosting.listening(server, names, Traffic(), endpoint.address, endpoint.identity) as hub:
        hosting.attend(hub, server, config.network.timeout)
    return _server_findings(config, Supplied(), server)


def check_as_client(config: Config, name: str, endpoint: Endpoint) -> dict[str, Any]:
    require_client(config, name)
    client = make_client(config, name, Supplied(), False, None, dry=True)
    timeout = config.network.timeout
    dial(
        client, endpoint.address, endpoint.identity, timeout, False, lambda: bool(client.enrolment)
    )
    return _client_findings(client)


def _checking_server(config: Config, supplied: Supplied, local: bool) -> Server:
    require_clients(config)
    require_room(config)
    party_device(config, SERVER)
    return Server(config, *open_server(config, supplied), local, begin=None)


def _server_findings(config: Config, supplied: Supplied, server: Server) -> dict[str, Any]:
    setup, aligned = server.setup, server.aligned
    assert setup is not None
    assert aligned is not None
    build_head(setup, supplied.head(config), party_device(config, SERVER))
    parties = {SERVER: _columns(server.holding, aligned.alignment.preprocessing)}
    for name, offer in setup.offers.items():
        parties[name] = {"rows": aligned.alignment.held[name]} | _uploads(setup.terms, name, offer)
    statement = guarantee(setup, setup.terms.plan.epsilon, server.labels.classes_stated)
    return _plan(setup.terms) | {
        "parties": parties,
        "statement": statement,
        "task": setup.task.model_dump(),
    }


def _client_findings(client: Client) -> dict[str, Any]:
    enrolment = client.enrolment
    assert enrolment is not None
    own = _columns(client.holding, enrolment.preprocessing)
    own |= _uploads(enrolment.terms, client.name, enrolment.offer)
    return _plan(enrolment.terms) | {"parties": {client.name: own}}


def _plan(terms: Terms) -> dict[str, Any]:
    events = [event.model_dump() for event in terms.plan.events()]
    return {
        "method": terms.method,
        "rows": terms.counts.model_dump(),
        "plan": terms.plan.model_dump() | {"directions": terms.directions, "events": events},
    }


def _columns(holding: Holding, preprocessing: Preprocessing) -> dict[str, Any]:
    columns: list[dict[str, Any]] = [
        {
            "name": code.name,
            "type": code.kind,
            "features": encoding.width(code),
            "stated": code.stated,
            "dropped_because": code.reason or None,
        }
        for code in preprocessing.columns
    ]
    if isinstance(holding, SampleHolding) and holding.text_names:
        text = {"name": ", ".join(holding.text_names), "type": "text", "stated": False}
        columns.insert(0, text | {"features": holding.backbone.width, "dropped_because": None})
    return {"rows": len(holding.keys), "columns": columns, "notices": holding.notices}


def _uploads(terms: Terms, client: str, offer: Offer) -> dict[str, Any]:
    return {
        "width": offer.width,
        "columns_used": offer.columns,
        "measurements": measurements(terms, client, offer),
        "uploads_reveal_columns": reveals_columns(terms, client, offer),
    }
