"""What the sealed protocol lets out about labels, through the real parties."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from federations import make_frames
from harness import (
    CHANNELS,
    ENCRYPTED,
    RANDOMISED,
    Rig,
    content,
    record_releases,
    stored_tensors,
)
from scipy import stats

from dpzv.privacy.randomness import SecretRandom
from dpzv.transport.messages import Message

SEEDED = {"privacy.insecure_noise_seed": 1}
HASH_WORDS, MODULUS, SCALE = 4, 2**46, 2**22
STREAMS = {f"{party}/{round_}" for party in ("bank", "telecom", "@head") for round_ in (0, 1)}
MODELS = "bank/encoder.safetensors", "telecom/encoder.safetensors", "server/head.safetensors"
# The values of a label, the settings that state them, and how far one can move a target.
TASKS = {
    "two classes": (["a", "b"], {"server.classes": ["a", "b"]}, 1.0),
    "four classes": (list("abcd"), {"server.classes": list("abcd")}, math.sqrt(2)),
    "regression": ([10.0, 12.0, 17.0, 30.0], {"server.label_range": [10, 30]}, 1.0),
}


def tables(values, rows=200):
    """The label rises with a column of each client, and the server has a column too."""
    server, clients = make_frames(rows)
    score = (clients["bank"].x1 - clients["telecom"].x1).rank(method="first") - 1
    labels = np.array(values)[(score * len(values) // rows).astype(int)]
    return server.assign(y=labels, own=np.cos(np.arange(rows)).round(3)), clients


def releases_of(out, settings, frames, replaying=None):
    """Every release that a run computes, by stream, and its rig.

    A later release may depend on the earlier ones, as composition allows. So a run that is to be
    compared goes on from those of `replaying`, whatever it has computed itself.
    """

    def instead(stream, value):
        if value.dtype != torch.uint64:
            return replaying[stream]
        return torch.cat([value[:HASH_WORDS], replaying[stream][HASH_WORDS:]])

    with pytest.MonkeyPatch.context() as monkeypatch:
        computed = record_releases(monkeypatch, replaying and instead)
        with Rig(out, settings | SEEDED, frames) as rig:
            rig.talk().finish()
    return {stream: value for stream, _, value in computed}, rig


def difference(ours, theirs):
    """Between two releases under the same masks, in the label's units."""
    if ours.dtype != torch.uint64:
        return (ours - theirs).flatten().numpy()
    words = (ours.numpy() - theirs.numpy())[HASH_WORDS:].view(np.int64)
    return ((words + MODULUS // 2) % MODULUS - MODULUS // 2) / SCALE


@pytest.fixture(scope="module", params=TASKS)
def encrypted(request, tmp_path_factory):
    values, stated, reach = TASKS[request.param]
    settings, frames = ENCRYPTED | stated, tables(values)
    releases, rig = releases_of(tmp_path_factory.mktemp("run"), settings, frames)
    assert releases.keys() == STREAMS
    return values, reach, settings, releases, rig


@pytest.mark.slow
@pytest.mark.seal
def test_one_label_moves_each_release_by_at_most_twice_the_clip(encrypted, tmp_path):
    values, reach, settings, releases, rig = encrypted
    server, clients = tables(values)
    training = server.id.isin([key[1:] for key in rig.server.aligned.keys[:140]])
    far_out = (clients["bank"].x1.abs() + clients["telecom"].x1.abs())[training]
    server.loc[far_out[server.y == values[0]].idxmax(), "y"] = values[-1]
    neighbour, _ = releases_of(tmp_path, settings, (server, clients), releases)
    for name, stream in rig.side.terms.privacy.streams.items():
        moved = difference(releases[name], neighbour[name])
        rounding = math.sqrt(len(moved)) * stream.noise.std / 700  # the grid is near σ/1024
        assert 2 * stream.noise.clip == pytest.approx(reach)
        assert 0.5 * reach < np.linalg.norm(moved) <= reach + rounding


@pytest.mark.slow
@pytest.mark.seal
def test_each_release_has_noise_of_its_own_of_the_reported_size(encrypted, tmp_path, monkeypatch):
    values, reach, settings, releases, rig = encrypted
    monkeypatch.setattr(SecretRandom, "normal", lambda self, count: torch.zeros(count).double())
    exact, _ = releases_of(tmp_path, settings, tables(values), releases)
    plan, draws = rig.side.terms.privacy, []
    multipliers = {event.name: event.noise_multiplier for event in plan.events()}
    for name, stream in plan.streams.items():
        std = multipliers[stream.event] * reach / 2
        draws.append(difference(releases[name], exact[name]) / std)
        assert 1e-4 < stats.chi2.cdf(np.square(draws[-1]).sum(), len(draws[-1])) < 1 - 1e-4
    pooled = np.concatenate(draws)
    assert pooled.std() == pytest.approx(1, abs=3 / math.sqrt(2 * len(pooled)))
    assert stats.kstest(pooled, "norm").pvalue > 0.001
    assert len({tuple(draw[:2].round(2)) for draw in draws}) == len(STREAMS)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [*CHANNELS, RANDOMISED | {"head.self_training": True}])
def test_labels_reach_clients_and_the_private_head_through_the_releases_alone(tmp_path, settings):
    def heard(rig):
        """Ciphertexts differ anyway, and so do the run's name and the key's number."""
        return [
            (client, answer.kind, [tensor.shape for tensor in answer.tensors.values()])
            if answer.kind == "targets"
            else (client, dict(answer.fields) | {"run": None})
            if answer.kind == "offer"
            else (client, content(answer))
            for client, _, answer in rig.transcript
        ]

    server, clients = tables(["a", "b"])
    releases, even = releases_of(tmp_path / "even", settings, (server, clients))
    rare = server.assign(y=["b"] + ["a"] * 199), clients
    _, skewed = releases_of(tmp_path / "skewed", settings, rare, releases)
    assert heard(even) == heard(skewed)
    for name in MODELS:
        assert stored_tensors(tmp_path / "even" / name) == stored_tensors(
            tmp_path / "skewed" / name
        )


@pytest.mark.slow
@pytest.mark.seal
@pytest.mark.parametrize(("epsilon", "rounds"), [(1.0, 1), (0.25, 3)])
def test_the_reported_epsilon_is_the_closed_forms_for_every_release(
    tmp_path, monkeypatch, epsilon, rounds
):
    computed = record_releases(monkeypatch)
    settings = ENCRYPTED | {"privacy.epsilon": epsilon, "sealed.rounds": rounds}
    with Rig(tmp_path, settings, make_frames(200)) as rig:
        rig.talk().finish()
    privacy = json.loads((tmp_path / "result.json").read_text())["privacy"]
    events, streams = privacy["events"], rig.side.terms.privacy.streams
    made = Counter(streams[stream].event for stream, _, _ in computed)
    assert {event["name"]: event["count"] for event in events} == made
    assert made.total() == 3 * rounds
    assert {event["rate"] for event in events} == {1}
    mu = math.sqrt(sum(event["count"] * (2 / event["noise_multiplier"]) ** 2 for event in events))
    claimed, cdf = privacy["epsilon"], stats.norm.cdf
    delta = cdf(mu / 2 - claimed / mu) - math.exp(claimed) * cdf(-mu / 2 - claimed / mu)
    assert 0.99e-5 < delta <= 1.000001e-5
    assert 0.99 * epsilon < claimed <= epsilon
    assert privacy["guess_chance"] == pytest.approx(cdf(mu / 2))
    assert (privacy["protects"], privacy["neighbours"]) == ("labels", "replace-one")
    assert privacy["holds_against"] == "clients that follow the protocol"


@pytest.mark.parametrize("task", TASKS)
def test_every_client_gets_one_draw_of_randomised_response_at_its_rates(tmp_path, task):
    values, stated, _ = TASKS[task]
    settings = RANDOMISED | stated | SEEDED | {"privacy.epsilon": 1.0}
    server, clients = tables(values, rows=6000)
    with Rig(tmp_path, settings, (server, clients)).until(0, "labels") as rig:
        draws = [rig.handle(name, Message("labels")) for name in ("bank", "telecom", "bank")]
        assert rig.server.releases.charged == {"@labels": 1}
        true = server.set_index("id").y[[key[1:] for key in rig.server.aligned.keys[:4200]]]
    assert len(set(map(content, draws))) == 1
    drawn, count = draws[0].tensors["labels"].numpy(), 4 if task == "four classes" else 2
    response = np.where(np.eye(count), math.e, 1) / (math.e + count - 1)
    for place, value in enumerate(values):
        share = (value - 10) / 20 if task == "regression" else None
        chances = response[place] if share is None else [1 - share, share] @ response
        seen = np.bincount(drawn[true == value].astype(int), minlength=count)
        assert stats.chisquare(seen, chances * seen.sum()).pvalue > 0.001


def test_randomised_labels_are_reported_as_holding_against_any_client(tmp_path):
    with Rig(tmp_path, RANDOMISED | {"privacy.epsilon": 1.0}, make_frames(200)) as rig:
        privacy = rig.talk().finish()["privacy"]
    keep = rig.side.terms.keep
    assert privacy["epsilon"] == privacy["label_epsilon"] == 1
    assert math.log(keep / (1 - keep)) == pytest.approx(1)
    assert privacy["guess_chance"] == pytest.approx(keep)
    assert (privacy["holds_against"], privacy["events"]) == ("any client", [])


@pytest.mark.slow
@pytest.mark.parametrize("settings", CHANNELS)
def test_only_the_insecure_seed_repeats_a_run_bit_for_bit(tmp_path, settings):
    def run(name, more):
        with Rig(tmp_path / name, settings | more | {"privacy.epsilon": 1.0}, frames) as rig:
            privacy = rig.talk().finish()["privacy"]
        return [stored_tensors(tmp_path / name / file) for file in MODELS], privacy

    frames = make_frames(200)
    assert all(a != b for a, b in zip(run("a", {})[0], run("b", {})[0], strict=True))
    (models, privacy), (again, _) = run("c", SEEDED), run("d", SEEDED)
    assert models == again
    assert (privacy["epsilon"], privacy["private"]) == (None, False)
    assert "NOT private" in privacy["statement"][0]
