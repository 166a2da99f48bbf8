"""Kill the server and the clients with SIGKILL at random moments of one run, then audit it."""

import argparse
import random
import struct
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from dpzv import storage
from dpzv.config import SERVER, load_config
from dpzv.privacy import accounting
from dpzv.privacy.plan import Event
from dpzv.report.terminal import say_table
from dpzv.vertical.client import read_manifest
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.open.client import Training
from dpzv.vertical.open.encoder import encoder_spec, initialise
from simulations.federation import Processes, local_scores, score, spread, workspace, write_tables

# CRC-32 of the rest, stream, index, number of float32 values.
RECORD = struct.Struct("<IIQQ")


def run_with_kills(parties, steps, kills, seed, last=0.9):
    """Half of the kills hit the server. Returns how many each party took, and the result.

    Every fourth comes soon after the one before, while that party starts up or catches up.
    """
    chance, made = random.Random(seed), Counter()
    victims = [SERVER if n % 2 else parties.clients[n // 2 % 2] for n in range(kills)]
    chance.shuffle(victims)
    moments = sorted(chance.uniform(1, last * steps) for _ in victims)
    for party in parties.parties:
        parties.start(party)
    for number, (victim, moment) in enumerate(zip(victims, moments, strict=True)):
        if number % 4 == 3:
            time.sleep(chance.uniform(0, 5))
        else:
            parties.until(lambda moment=moment: parties.steps() >= moment)
            time.sleep(chance.uniform(0, 0.05))
        made[victim] += parties.kill(victim)
        parties.start(victim, "--resume")
    return made, parties.result()


def read_releases(folder, streams):
    """Every record of releases.log as (stream, index, bytes), without the server's own reader."""
    content = (folder / "releases.log").read_bytes()
    place, records = content.index(b"\n") + 1, []
    while place < len(content):
        _, stream, index, count = RECORD.unpack_from(content, place)
        start, place = place + RECORD.size, place + RECORD.size + 4 * count
        records.append((sorted(streams)[stream], index, content[start:place]))
    return records


def rebuild_encoder(config, folder, replies):
    """The weights that the start, the secret seed and each logged reply, applied once, give."""
    loaded, supplied = load_config(config), InMemoryInputs()
    manifest = read_manifest(storage.read_checked_json(folder / "run.json"))
    dataset = open_client(loaded, folder.name, supplied)
    rows = dataset.locate(storage.read_checked_json(folder / "rows.json")["keys"])
    matrix, terms = dataset.encode(manifest.preprocessing, rows), manifest.terms
    encoder = encoder_spec(loaded, supplied, dataset).build(matrix.shape[1])[0]
    initialise(encoder, matrix[: terms.counts.train], False, terms.start_gain)
    features = torch.from_numpy(matrix)
    training = Training(folder.name, manifest, encoder, features, loaded.train.smoothing)
    for step in range(terms.plan.schedule.steps):
        reply = torch.tensor(np.frombuffer(replies[step], "<f4")) if step in replies else None
        training.advance(training.inputs(), reply)
    return training.encoder.state_dict()


def audit(parties, result, rebuild=True):
    """Compare the server's log with what each client saw, and with its final encoder."""
    records = read_releases(parties.files(SERVER), [*parties.clients, "@head"])
    schedule, privacy = result["plan"]["schedule"], result["privacy"]
    found = Counter(computed_twice=len(records) - len({record[:2] for record in records}))
    uses = 0
    for client in parties.clients:
        replies = {index: content for stream, index, content in records if stream == client}
        logged = {step: f"{zlib.crc32(content):08x}" for step, content in replies.items()}
        applied = parties.applied(client)
        seen = {(step, crc) for step, crc in applied if crc != "skipped"}
        found["replies"] += len(seen)
        found["unlike_log"] += sum(crc != logged.get(step, "skipped") for step, crc in applied)
        found["skipped"] += schedule["steps"] - len(replies)
        uses += len({step // schedule["batches"] for step, _ in seen})  # a row: once an epoch
        if not rebuild:
            continue
        final = storage.read_tensors(parties.files(client) / "encoder.safetensors")[0]
        rebuilt = rebuild_encoder(parties.config, parties.files(client), replies)
        found["encoders_unlike_log"] += not all(
            torch.allclose(final[name], rebuilt[name].cpu(), atol=1e-6) for name in final
        )
    counts = {"replies": uses, "head": sum(stream == "@head" for stream, _, _ in records)}
    events = [Event(**event | {"count": counts[event["name"]]}) for event in privacy["events"]]
    return {**found, "epsilon_seen": accounting.epsilon(events, privacy["delta"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=400, help="for each client")
    parser.add_argument("--runs", type=int, default=10, help="undisturbed ones, to compare with")
    parser.add_argument("--seed", type=int, default=0, help="picks the victims and the moments")
    given = parser.parse_args()
    with workspace() as folder:
        config = write_tables(folder / "files", ["bank", "telecom"], given.rows, given.steps, 0.05)
        with Processes(config, folder) as parties:
            made, result = run_with_kills(parties, given.steps, given.kills, given.seed)
        found = audit(parties, result)
        calm = local_scores(config, folder, given.runs)
        frozen = local_scores(config, folder, 1, "frozen")
    epsilon = result["privacy"]["epsilon"]
    say_table(
        ["", "measured"],
        [
            ["kills", ", ".join(f"{party} {count}" for party, count in sorted(made.items()))],
            ["test AUC, with kills", f"{score(result):.4f}"],
            [f"test AUC, {given.runs} undisturbed runs", spread(calm)],
            ["test AUC, frozen encoders", f"{frozen[0]:.4f}"],
            ["replies that clients saw", found["replies"]],
            ["client steps skipped", found["skipped"]],
            ["head steps skipped", result["parties"][SERVER]["steps_skipped"]],
            ["releases computed twice", found["computed_twice"]],
            ["replies unlike the server's log", found["unlike_log"]],
            ["encoders unlike one rebuilt from the log", found["encoders_unlike_log"]],
            ["ε of what was released", f"{found['epsilon_seen']:.4f}"],
            ["ε reported", f"{epsilon:.4f}"],
        ],
    )
    faults = found["computed_twice"] + found["unlike_log"] + found["encoders_unlike_log"]
    return int(faults > 0 or found["epsilon_seen"] > epsilon + 1e-9)


if __name__ == "__main__":
    sys.exit(main())
