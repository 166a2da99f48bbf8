"""Looking at the data and the plan without training, and so without spending any budget."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpzv.config import SERVER, Config
from dpzv.data import encoding
from dpzv.data.dataset import MAIN, PartyDataset, Preprocessing
from dpzv.runs import results
from dpzv.runs.budget import require_room
from dpzv.runs.results import Findings, PartyFindings
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_client import run_client
from dpzv.transport.memory import exchange
from dpzv.vertical import serve
from dpzv.vertical.backbones import BackboneDataset
from dpzv.vertical.client import Client
from dpzv.vertical.deployment import Endpoint, require_client, require_clients
from dpzv.vertical.inputs import InMemoryInputs, open_client, open_server
from dpzv.vertical.planning import Planner
from dpzv.vertical.result import disclosure
from dpzv.vertical.spec import TrainingSpec, protocol_of


def check_all(config: Config, supplied: InMemoryInputs) -> Findings:
    """Every party in this process, up to the point where training would start."""
    server = _planner(config, supplied, local=True)
    clients = [Client(config, name, None, supplied, True) for name in config.client_names]
    exchange(server, clients, Traffic())
    findings = _server_findings(server)
    own = {client.name: _client_part(client) for client in clients}
    return findings.model_copy(update={"parties": findings.parties | own})


def check_alone(config: Config, party: str) -> Findings:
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
    return Findings(parties={party: PartyFindings(**_columns(dataset, preprocessing))})


def check_as_server(config: Config, endpoint: Endpoint) -> Findings:
    server = _planner(config, InMemoryInputs(), local=False)
    names = config.client_names
    with serve.listening(server, names, Traffic(), endpoint.address, endpoint.identity) as link:
        serve.wait_for_clients(link, server, config.network.timeout)
    return _server_findings(server)


def check_as_client(config: Config, name: str, endpoint: Endpoint) -> Findings:
    require_client(config, name)
    client, timeout = Client(config, name, None, InMemoryInputs(), False), config.network.timeout
    run_client(client, endpoint.address, endpoint.identity, timeout, False, lambda: client.done)
    assert client.manifest is not None
    agreed = _plan(client.manifest.terms, {name: client.manifest.offer})
    return Findings(**agreed, parties={name: _client_part(client)})


def _planner(config: Config, supplied: InMemoryInputs, local: bool) -> Planner:
    require_clients(config)
    require_room(config)
    return Planner(config, supplied, local)


def _server_findings(server: Planner) -> Findings:
    assert server.spec is not None
    assert server.aligned is not None
    spec, alignment = server.spec, server.aligned.alignment
    parties = {SERVER: PartyFindings(**_columns(server.dataset, alignment.preprocessing))}
    for name, offer in spec.offers.items():
        parties[name] = PartyFindings(
            rows=alignment.held[name], **spec.terms.disclosure(name, offer)
        )
    return Findings(
        **_plan(spec.terms, spec.offers),
        parties=parties,
        statement=spec.statement(server.labels.classes_stated),
        task=results.Task.of(spec.task),
    )


def _client_part(client: Client) -> PartyFindings:
    manifest = client.manifest
    assert manifest is not None
    shown = manifest.terms.disclosure(client.name, manifest.offer)
    return PartyFindings(**_columns(client.dataset, manifest.preprocessing), **shown)


def _plan(terms: TrainingSpec, offers: Mapping[str, Any]) -> dict[str, Any]:
    fields, events = terms.findings(), [results.Event.of(e) for e in terms.privacy.events()]
    return fields | {
        "protocol": protocol_of(terms.method),
        "method": terms.method,
        "rows": results.Rows.of(terms.counts),
        "plan": results.PlanFindings(**fields["plan"], events=events),
        "privacy": disclosure(terms, offers),
    }


def _columns(dataset: PartyDataset, preprocessing: Preprocessing) -> dict[str, Any]:
    columns = [
        results.Column(
            name=code.name,
            type=code.kind,
            features=encoding.width(code),
            stated=code.stated,
            dropped_because=code.reason or None,
        )
        for code in preprocessing.columns
    ]
    if isinstance(dataset, BackboneDataset) and dataset.text_names:
        name, width = ", ".join(dataset.text_names), dataset.backbone.width
        text = results.Column(
            name=name, type="text", features=width, stated=False, dropped_because=None
        )
        columns.insert(0, text)
    return {"rows": len(dataset.keys), "columns": columns, "notices": dataset.notices}
