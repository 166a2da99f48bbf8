"""Looking at the data and the plan without training, and so without spending any budget."""

import logging
from typing import Any

import numpy as np

from dpzv.config import SERVER, Config
from dpzv.data import encoding
from dpzv.data.dataset import MAIN, PartyDataset, Preprocessing
from dpzv.runs.budget import require_room
from dpzv.runs.usage import party_device
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_client import run_client
from dpzv.transport.memory import exchange
from dpzv.vertical import serve
from dpzv.vertical.backbones import BackboneDataset
from dpzv.vertical.client import make_client
from dpzv.vertical.deployment import Endpoint, require_client, require_clients
from dpzv.vertical.inputs import InMemoryInputs, open_client, open_server
from dpzv.vertical.open.client import Client
from dpzv.vertical.open.guarantee import guarantee, measurements, reveals_columns
from dpzv.vertical.open.head import build_head
from dpzv.vertical.open.spec import EncoderInfo, TrainingSpec
from dpzv.vertical.planning import Server


def check_all(config: Config, supplied: InMemoryInputs) -> dict[str, Any]:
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
        dataset = open_server(config, InMemoryInputs())[0]
    else:
        require_client(config, party)
        dataset = open_client(config, party, InMemoryInputs(), dry=True)
    rows = np.flatnonzero([key.startswith(MAIN) for key in dataset.keys])
    preprocessing = dataset.fit(rows)
    dataset.encode(preprocessing, np.arange(len(dataset.keys)))
    for notice in dataset.notices:
        logging.getLogger(f"dpzv.{party}").warning("%s", notice)
    return {"parties": {party: _columns(dataset, preprocessing)}}


def check_as_server(config: Config, endpoint: Endpoint) -> dict[str, Any]:
    server = _checking_server(config, InMemoryInputs(), local=False)
    names = config.client_names
    with serve.listening(server, names, Traffic(), endpoint.address, endpoint.identity) as listener:
        serve.wait_for_clients(listener, server, config.network.timeout)
    return _server_findings(config, InMemoryInputs(), server)


def check_as_client(config: Config, name: str, endpoint: Endpoint) -> dict[str, Any]:
    require_client(config, name)
    client = make_client(config, name, InMemoryInputs(), False, None, dry=True)
    timeout = config.network.timeout
    run_client(
        client, endpoint.address, endpoint.identity, timeout, False, lambda: bool(client.enrolment)
    )
    return _client_findings(client)


def _checking_server(config: Config, supplied: InMemoryInputs, local: bool) -> Server:
    require_clients(config)
    require_room(config)
    party_device(config, SERVER)
    return Server(config, *open_server(config, supplied), local, begin=None)


def _server_findings(config: Config, supplied: InMemoryInputs, server: Server) -> dict[str, Any]:
    setup, aligned = server.setup, server.aligned
    assert setup is not None
    assert aligned is not None
    build_head(setup, supplied.head(config), party_device(config, SERVER))
    parties = {SERVER: _columns(server.dataset, aligned.alignment.preprocessing)}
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
    own = _columns(client.dataset, enrolment.preprocessing)
    own |= _uploads(enrolment.terms, client.name, enrolment.offer)
    return _plan(enrolment.terms) | {"parties": {client.name: own}}


def _plan(terms: TrainingSpec) -> dict[str, Any]:
    events = [event.model_dump() for event in terms.plan.privacy.events()]
    return {
        "method": terms.method,
        "rows": terms.counts.model_dump(),
        "plan": terms.plan.model_dump() | {"directions": terms.directions, "events": events},
    }


def _columns(dataset: PartyDataset, preprocessing: Preprocessing) -> dict[str, Any]:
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
    if isinstance(dataset, BackboneDataset) and dataset.text_names:
        text = {"name": ", ".join(dataset.text_names), "type": "text", "stated": False}
        columns.insert(0, text | {"features": dataset.backbone.width, "dropped_because": None})
    return {"rows": len(dataset.keys), "columns": columns, "notices": dataset.notices}


def _uploads(terms: TrainingSpec, client: str, offer: EncoderInfo) -> dict[str, Any]:
    return {
        "width": offer.width,
        "columns_used": offer.columns,
        "measurements": measurements(terms, client, offer),
        "uploads_reveal_columns": reveals_columns(terms, client, offer),
    }
