"""Finished runs on a table with every kind of column, and their parties as threads."""

import threading
from contextlib import suppress

import httpx
import numpy as np
import pandas as pd
import pytest
from federations import make_frames, write_federation
from threads import DEADLINE, background, until

from dpzv.config import SERVER, load_config
from dpzv.serving.access import Access
from dpzv.serving.client import serve_rows
from dpzv.serving.server import serve_scores
from dpzv.transport.channel import Address
from dpzv.vertical.deployment import Endpoint
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.prediction import Options, predict_locally
from dpzv.vertical.simulation import simulate
from simulations.federation import LOOPBACK, free_port

CLIENTS = "bank", "telecom"
METHODS = {"sealed": {"method": "sealed", "sealed.labels": "randomised"}, "open": {}}


def frames(rows, seed):
    server, clients = make_frames(rows, seed)
    random = np.random.default_rng(seed)
    server["income"] = np.where(
        random.random(rows) < 0.1, None, random.normal(50, 9, rows).round(3)
    )
    server["region"] = random.choice(["north", "south", "east"], rows)
    server["owner"] = random.random(rows) < 0.3 + 0.4 * (server["y"] == "yes")
    days = pd.to_timedelta(random.integers(0, 900, rows), "D")
    server["opened"] = (pd.Timestamp("2020-01-01") + days).strftime("%d/%m/%Y")
    return server, clients


class Parties:
    """A finished run, with 40 new rows. The bank lacks c00003, and both clients lack c00005."""

    def __init__(self, config, settings, out, folder):
        self.path, self.out, self.folder = config, out, folder
        self.settings = settings | {"serve.deadline": 60}
        self.endpoint = Endpoint(Address(LOOPBACK, free_port()), None)
        self.address = Address(LOOPBACK, free_port())
        self.http = httpx.Client(
            base_url=f"http://{self.address}", trust_env=False, timeout=DEADLINE, verify=False
        )
        self.running = {}
        server, clients = frames(40, seed=1)
        self.tables = {
            SERVER: server.drop(columns="y"),
            "bank": clients["bank"].drop([3, 5]),
            "telecom": clients["telecom"].drop(5)[::-1],
        }
        self.rows = self.tables[SERVER].to_dict("records")
        for party, table in self.tables.items():
            table.to_csv(self.file(party), index=False)

    def file(self, party):
        return self.folder / f"new-{party}.csv"

    def config(self, settings=None):
        return load_config(self.path, self.settings | (settings or {}))

    def start(self, party, settings=None, endpoint=None, access=None, **options):
        config, stop, endpoint = self.config(settings), threading.Event(), endpoint or self.endpoint
        if party == SERVER:
            arguments = self.out, Options(**options), endpoint, access or Access(self.address)
            future = background(serve_scores, config, *arguments, stop)
        else:
            arguments = party, self.out, self.file(party), endpoint
            future = background(serve_rows, config, *arguments, stop)
        self.running[party] = stop, future
        if party == SERVER:
            self.until()
        return future

    def start_all(self, settings=None, **options):
        self.start(SERVER, settings, **options)
        for name in CLIENTS:
            self.start(name, settings)
        self.until(bank="up", telecom="up")

    def stop(self, *parties):
        for party in parties:
            self.running[party][0].set()
        for party in parties:
            self.running.pop(party)[1].result(DEADLINE)

    def until(self, **states):
        def reached():
            for _, future in self.running.values():
                assert not future.done(), future.result()
            with suppress(httpx.TransportError):
                return states.items() <= self.http.get("/healthz").json().get("clients", {}).items()

        until(reached)

    def post(self, rows, **options):
        return self.http.post("/v1/score", json={"rows": rows}, **options)

    def score(self, rows):
        response = self.post(rows)
        assert response.status_code == 200, response.text
        return response.json()["rows"]

    def predict(self, parties=(SERVER, *CLIENTS), **options):
        """What `dpzv predict --missing fallback` gives for these parties' files."""
        supplied = InMemoryInputs(tables={party: self.file(party) for party in parties})
        chosen = Options(**{"missing": "fallback"} | options)
        return pd.DataFrame(predict_locally(self.config(), self.out, chosen, supplied).columns)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Trains each kind of run once."""
    runs = {}

    def run(method, **more):
        if (key := (method, repr(more))) not in runs:
            folder = tmp_path_factory.mktemp(method)
            config = write_federation(folder / "files", rows=300)
            server = frames(300, seed=0)[0]
            if "server.label_range" in more:
                server["y"] = (server["y"] == "yes") * 4 + server["owner"]
            server.to_csv(folder / "files" / "labels.csv", index=False)
            settings = METHODS[method] | {"network.transport": "memory"} | more
            simulate(load_config(config, settings), folder / "run")
            runs[key] = config, settings, folder / "run"
        return runs[key]

    return run


@pytest.fixture
def make_parties(finished, tmp_path):
    made = []

    def make(method="sealed", **more):
        made.append(Parties(*finished(method, **more), tmp_path))
        return made[-1]

    yield make
    for parties in made:
        parties.http.close()
        parties.stop(*parties.running)
        for path in parties.out.glob("*/served.sqlite*"):
            path.unlink()


@pytest.fixture
def parties(make_parties):
    return make_parties()
