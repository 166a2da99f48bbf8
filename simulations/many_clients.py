"""Train with many clients on one server, over loopback with TLS: its memory and its speed."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from dpzv.config import SERVER, load_config
from dpzv.report.terminal import say_table
from dpzv.transport.channel import Address
from dpzv.transport.tls import Identity
from dpzv.vertical.deployment import Endpoint, join
from simulations.federation import Processes, score, workspace, write_tables


def run_many(folder, clients, rows, steps, threads=False):
    """The server is always a process of its own, so that the memory it reports is its alone."""
    names = [f"client{number:02}" for number in range(clients)]
    config = write_tables(folder / "files", names, rows, steps)
    plain = ["--set", "data.matching=plain"]  # matching.py times the matching
    with ThreadPoolExecutor(clients) as pool, Processes(config, folder) as parties:
        for party in [SERVER] if threads else parties.parties:
            parties.start(party, *plain)
        loaded = load_config(config, {"data.matching": "plain", "network.timeout": 120})

        def take_part(name):
            identity = Identity.load(folder / "certs" / name, name)
            endpoint = Endpoint(Address.parse(parties.address), identity)
            join(loaded, name, parties.out(name), endpoint, resume=False)

        parties.until(lambda: "listening on" in parties.log(SERVER), 600)
        list(pool.map(take_part, names if threads else []))
        return parties.result(1800)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=160, help="for each client")
    parser.add_argument(
        "--threads", action="store_true", help="run all clients in one process, to save memory"
    )
    given = parser.parse_args()
    with workspace() as folder:
        result = run_many(folder, given.clients, given.rows, given.steps, given.threads)
    server = result["parties"].pop(SERVER)
    steps, seconds = sum(p["steps"] for p in result["parties"].values()), result["train_seconds"]
    say_table(
        ["clients", "steps", "seconds", "steps per second", "server's peak memory, MB", "test AUC"],
        [
            [
                given.clients,
                steps,
                f"{seconds:.1f}",
                f"{steps / seconds:.0f}",
                f"{server['peak_memory_bytes'] / 1e6:.0f}",
                f"{score(result):.4f}",
            ]
        ],
        left=0,
    )


if __name__ == "__main__":
    main()
