"""Train on three hosts in network namespaces, with TLS, through a partition, loss and delay.

Needs root, iproute2 and nftables, and for the delay vde-switch and vde-wirefilter.
"""

import argparse
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from dpzv.config import SERVER
from dpzv.report.terminal import say_table
from simulations.federation import Processes, local_scores, score, spread, workspace, write_tables

# These addresses exist only inside the namespaces, which have no route to anywhere else.
HOSTS = {SERVER: "10.77.0.1", "bank": "10.77.0.2", "telecom": "10.77.0.3"}
CLIENTS = list(HOSTS)[1:]
SWITCH = "switch"
# A closed port answers at once, so a refused connection takes one round trip.
ROUND_TRIP = """
import socket, sys, time
times = []
for _ in range(5):
    with socket.socket() as link:
        link.settimeout(5)
        start = time.monotonic()
        link.connect_ex((sys.argv[1], 9))
        times.append(time.monotonic() - start)
print(min(times))
"""


def unavailable():
    """Why this machine cannot run the simulation, or None."""
    if missing := [t for t in ("ip", "nft", "vde_switch", "wirefilter") if not shutil.which(t)]:
        return f"{', '.join(missing)} not installed"
    try:
        with Network() as network:
            network.run(SWITCH, "ip tuntap add trial mode tap")
            network.drop(SERVER, "trial", "numgen random mod 100 < 1")
    except RuntimeError as error:
        return f"cannot make network namespaces: {error}"
    return None


class Network:
    """Three hosts and a switch, each a namespace. Leaving the `with` block removes them."""

    def __init__(self):
        self.tag = f"dpzv-{secrets.token_hex(3)}"
        self._made = ExitStack()

    def __enter__(self):
        with ExitStack() as made:
            for host in SWITCH, *HOSTS:
                _run(["ip", "netns", "add", self._name(host)])
                made.callback(_run, ["ip", "netns", "delete", self._name(host)])
            self.run(SWITCH, "ip link add lan up type bridge")
            for host, address in HOSTS.items():
                peer = f"peer name eth0 netns {self._name(host)}"
                self.run(SWITCH, f"ip link add to-{host} master lan up type veth {peer}")
                self.run(host, f"ip address add {address}/24 dev eth0")
                # Without this a "packet" is up to 64 kB, and a loss rate means little.
                self.run(host, "ip link set eth0 gso_max_segs 1 up")
                self.run(host, "ip link set lo up")
            self._made = made.pop_all()
        return self

    def __exit__(self, *_):
        self._made.close()

    def inside(self, host):
        return ["ip", "netns", "exec", self._name(host)]

    def run(self, host, command, *more):
        return _run([*self.inside(host), *command.split(), *more])

    def drop(self, host, table, match):
        """Drop on arrival, so that the sender gets no error."""
        chain = f"chain in {{ type filter hook input priority 0; {match} counter drop; }}"
        self.run(host, "nft", f"table ip {table} {{ {chain}; }}")

    def dropped(self, host, table):
        return int(self.run(host, f"nft list table ip {table}").split("packets ")[1].split()[0])

    def lose(self, percent):
        for host in HOSTS:
            self.drop(host, "loss", f"numgen random mod 100 < {percent}")

    @contextmanager
    def partition(self, client):
        sides = (SERVER, client), (client, SERVER)
        for host, other in sides:
            self.drop(host, "partition", f"ip saddr {HOSTS[other]}")
        yield
        for host, _ in sides:
            self.run(host, "nft delete table ip partition")

    def delay(self, milliseconds):
        """Each way, on the server's link. wirefilter does it, since not every kernel has netem."""
        sockets = Path(self._made.enter_context(tempfile.TemporaryDirectory())) / "vde"
        self.run(SWITCH, "ip link add slow up type bridge")
        self.run(SWITCH, f"ip link set to-{SERVER} master slow")
        for tap, bridge in ("near", "slow"), ("far", "lan"):
            self.run(SWITCH, f"ip tuntap add {tap} mode tap")
            self.run(SWITCH, f"ip link set {tap} master {bridge} up")
        self._background("vde_switch", "--hub", "--tap", "near", "--sock", sockets)
        _until((sockets / "ctl").exists)
        self._background("wirefilter", "-v", f"{sockets}:tap://far", "-d", str(milliseconds))
        _until(lambda: self.run(SWITCH, "bridge link").count("forwarding") == len(HOSTS) + 2)

    def round_trip(self):
        """Seconds from a client to the server and back."""
        return float(self.run(CLIENTS[0], "", sys.executable, "-c", ROUND_TRIP, HOSTS[SERVER]))

    def _name(self, host):
        return f"{self.tag}-{host}"

    def _background(self, *command):
        """These tools end when their input does, so they cannot outlive this process."""
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            [*self.inside(SWITCH), *command], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
        )
        self._made.callback(process.communicate, timeout=30)
        self._made.callback(process.kill)


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout


def _until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the delayed link did not come up")
        time.sleep(0.05)


def run_across(config, folder, steps, loss=0, partition=0.0, delay=0):
    """One run. The partition cuts a client off for that many seconds, a quarter of the way in."""
    with Network() as network, Processes(config, folder, HOSTS[SERVER], network.inside) as parties:
        if delay:
            network.delay(delay)
        round_trip = network.round_trip()
        if loss:
            network.lose(loss)
        for party in parties.parties:
            parties.start(party)
        cut_at = None
        if partition:
            parties.until(lambda: parties.steps() >= steps // 4)
            with network.partition(CLIENTS[0]):
                time.sleep(partition)
                cut_at = parties.steps()
        result = parties.result(540)
        return {
            "result": result,
            "tag": network.tag,
            "round_trip": round_trip,
            "cut_at": cut_at,
            "dropped": sum(network.dropped(host, "loss") for host in HOSTS) if loss else 0,
            "reconnections": sum(parties.log(c).count(" connected to ") - 1 for c in CLIENTS),
            "skipped": sum(party["steps_skipped"] for party in result["parties"].values()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=80, help="for each client")
    parser.add_argument("--loss", type=int, default=5, help="percent of packets, each way")
    parser.add_argument("--partition", type=float, default=45, help="seconds")
    parser.add_argument("--delay", type=int, default=50, help="milliseconds, each way")
    parser.add_argument("--runs", type=int, default=10, help="local ones, to compare with")
    given = parser.parse_args()
    if reason := unavailable():
        sys.exit(f"error: {reason}")
    faults = {
        f"{given.partition:g} s partition, {given.loss}% loss": {
            "loss": given.loss,
            "partition": given.partition,
        },
        f"{given.delay} ms delay": {"delay": given.delay},
    }
    rows = []
    with workspace() as folder:
        config = write_tables(folder / "files", CLIENTS, given.rows, given.steps, 0.02)
        for number, (name, fault) in enumerate(faults.items()):
            run = run_across(config, folder / f"run-{number}", given.steps, **fault)
            figures = f"{score(run['result']):.4f}", f"{run['result']['train_seconds']:.1f}"
            counts = run["dropped"], run["reconnections"], run["skipped"]
            rows.append([name, *figures, f"{1000 * run['round_trip']:.1f}", *counts])
        local = spread(local_scores(config, folder, given.runs))
        frozen = local_scores(config, folder, 1, "frozen")[0]
    rows.append([f"local, {given.runs} runs", local, *[""] * 5])
    rows.append(["local, frozen encoders", f"{frozen:.4f}", *[""] * 5])
    columns = "test AUC", "seconds", "round trip, ms", "packets lost", "reconnections", "skipped"
    say_table(["network", *columns], rows)


if __name__ == "__main__":
    main()
