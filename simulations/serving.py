"""How fast one row is scored over HTTP, with two clients, beside a bare FastAPI route.

    python -m simulations.serving [--requests 3000] [--connections 8] [--case sealed]

Each party is a process, with mutual TLS on loopback. Every request asks for an ID that is new to
the clients, so each of them adds to its count before it answers. Under a cap, it also waits for
the disk.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import psutil
from fastapi import FastAPI

from dpzv.config import SERVER, load_config
from dpzv.vertical.simulation import simulate
from simulations.federation import LOOPBACK, Processes, free_port, workspace, write_tables

CLIENTS = ["bank", "telecom"]
TRAINING_ROWS, WARM_UP = 4000, 200
SEALED = {"method": "sealed", "sealed.labels": "randomised"}
CASES = {"sealed": SEALED, "capped": SEALED | {"serve.max_ids_per_day": 10**9}, "open": {}}


def own_columns(rows):
    """Eight numbers and four categories for the server."""
    random = np.random.default_rng(1)
    numbers = {f"n{at}": random.normal(size=rows).round(3) for at in range(8)}
    return pd.DataFrame(numbers | {f"c{at}": random.choice(list("abcde"), rows) for at in range(4)})


class Connection:
    """HTTP by hand, since a client library would cost as much as the route that it measures."""

    @classmethod
    async def open(cls, port):
        connection = cls()
        connection.reader, connection.writer = await asyncio.open_connection(LOOPBACK, port)
        return connection

    async def post(self, row):
        body = json.dumps({"rows": [row]})
        head = f"POST /v1/score HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Type: application/json"
        self.writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        async with asyncio.timeout(30):
            headers = (await self.reader.readuntil(b"\r\n\r\n")).lower()
            size = int(headers.partition(b"content-length:")[2].split()[0])
            return json.loads(await self.reader.readexactly(size))["rows"][0]


async def send(port, rows, connections):
    """Each request's seconds, the requests a second, and how many were scored without a client."""
    waiting, seconds, incomplete = iter(rows), [], []

    async def keep_asking():
        connection = await Connection.open(port)
        for row in waiting:
            started = time.perf_counter()
            incomplete.append(bool((await connection.post(row))["missing_at"]))
            seconds.append(time.perf_counter() - started)
        connection.writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    return seconds, len(rows) / (time.perf_counter() - started), sum(incomplete)


def is_ready(port, row):
    with suppress(OSError):
        return not asyncio.run(send(port, [row], 1))[2]


def measure(port, rows, connections, processes):
    """Half of the rows go one at a time, and half on several connections."""

    def cpu_seconds():
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)

    asyncio.run(send(port, rows[:WARM_UP], 1))
    single, crowd = rows[WARM_UP::2], rows[WARM_UP + 1 :: 2]
    before = cpu_seconds()
    seconds, single_rate, first = asyncio.run(send(port, single, 1))
    cpu = cpu_seconds() - before
    _, rate, second = asyncio.run(send(port, crowd, connections))
    return {
        "median ms": 1000 * np.median(seconds),
        "99th percentile ms": 1000 * np.quantile(seconds, 0.99),
        "CPU ms, all parties": 1000 * cpu / len(single),
        "requests/s, 1 connection": single_rate,
        f"requests/s, {connections} connections": rate,
        "without a client": first + second,
    }


@contextmanager
def serving(folder, rows, case):
    """Train a run, and start its parties. Yields them, the HTTP port and rows to ask about."""
    files, port, run = folder / "files", free_port(), folder / "run"
    config = write_tables(files, CLIENTS, max(rows, TRAINING_ROWS), steps=16)
    labels = pd.read_csv(files / "labels.csv")
    table = labels.join(own_columns(len(labels)))
    table[:TRAINING_ROWS].to_csv(files / "labels.csv", index=False)
    settings = CASES[case] | {"network.transport": "memory"}
    simulate(load_config(config, settings), run)
    asked = table.drop(columns="y")[:rows].to_dict("records")
    with Processes(config, folder) as parties:
        for party in parties.parties:
            what = f"{LOOPBACK}:{port}" if party == SERVER else files / f"{party}.csv"
            changes = [f"--set={key}={value}" for key, value in settings.items()]
            parties.start(party, "--out", run, "--serve", what, *changes)
        parties.until(lambda: is_ready(port, asked[0]))
        yield parties, port, asked


def bare_app():
    app = FastAPI()

    @app.post("/v1/score")
    async def score(body: dict) -> dict:
        fixed = {"prediction": "no", "probabilities": {"no": 0.5, "yes": 0.5}, "missing_at": []}
        return {"rows": [{"id": row["id"], **fixed} for row in body["rows"]]}

    return app


def measure_bare(rows, connections):
    """With the event loop and the HTTP parser that dpzv uses."""
    port, deadline = free_port(), time.monotonic() + 120
    command = [sys.executable, "-m", "uvicorn", "--factory", "simulations.serving:bare_app"]
    command += [f"--host={LOOPBACK}", f"--port={port}", "--loop=asyncio", "--http=h11"]
    with subprocess.Popen([*command, "--log-level=warning"]) as process:
        try:
            while not is_ready(port, rows[0]):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the bare route did not start")
                time.sleep(0.1)
            return measure(port, rows, connections, [process])
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=3000, help="in each of the two phases")
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--case", choices=CASES, action="append")
    options, found = parser.parse_args(), {}
    for case in options.case or CASES:
        count = WARM_UP + 2 * options.requests
        with workspace() as folder, serving(folder, count, case) as (parties, port, rows):
            found[case] = measure(port, rows, options.connections, parties.running.values())
    found["bare FastAPI route"] = measure_bare(rows, options.connections)
    print(pd.DataFrame(found).round(2).to_string())


if __name__ == "__main__":
    main()
