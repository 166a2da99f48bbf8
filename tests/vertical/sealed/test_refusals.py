"""What a sealed server makes of bad requests, and a client of a server that asks too much."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from federations import make_frames
from harness import CHANNELS, ENCRYPTED, RANDOMISED, Rig, changed, content

import dpzv
from dpzv.errors import InputError, RunError
from dpzv.transport.messages import Message, ProtocolError, Refusal
from dpzv.vertical.sealed import packing
from dpzv.vertical.sealed.bfv import PRIMES

USAGE = {"pid": 1, "device": "cpu", "peak_memory_bytes": 0}


@pytest.fixture
def start(tmp_path):
    return lambda settings, name="run": Rig(tmp_path / name, settings, make_frames(200))


def with_fields(message, **fields):
    return dataclasses.replace(message, fields={**message.fields, **fields})


def with_word(message, name, word):
    words = message.tensors[name].numpy().copy()
    words.flat[0] = word
    return changed(message, **{name: torch.from_numpy(words)})


def refuse_all(rig, client, cases):
    charged, size = rig.server.releases.charged, rig.server.releases.size
    for message, why in cases:
        with pytest.raises(ProtocolError, match=why):
            rig.server.handle(client, message)
    assert (rig.server.releases.charged, rig.server.releases.size) == (charged, size)


def mislead(rig, kind, alter):
    """The bank gets `alter(answer)` for each answer of this kind. Returns all that it sends."""
    sent, handle = [], rig.handle

    def misleading(client, message):
        if client == "bank":
            sent.append(message.kind)
        answer = handle(client, message)
        return alter(answer) if answer and (client, answer.kind) == ("bank", kind) else answer

    rig.handle = misleading
    return sent


@pytest.mark.seal
def test_a_bad_request_for_sums_is_refused_and_charges_nothing(start):
    with start(ENCRYPTED).until(0, "sums") as rig:
        client, good = rig.held
        words = good.tensors["request"]
        cases = [
            (changed(good, request=words[1:]), "64-bit words of shape"),
            (changed(good, request=words[:, 1:]), "64-bit words of shape"),
            (changed(good, request=words.flatten()), "64-bit words of shape"),
            (changed(good, request=torch.zeros(words.shape)), "64-bit words of shape"),
            (dataclasses.replace(good, tensors={}), "64-bit words of shape"),
            (with_word(good, "request", PRIMES[0]), "below its modulus"),
            (with_word(good, "request", 2**64 - 1), "below its modulus"),
            (with_fields(good, sums=0), "malformed: 'sums'"),
            (with_fields(good, sums=513), "the plan allows"),
            (with_fields(good, key=-1), "malformed: 'key'"),
            (dataclasses.replace(good, step=1), "round 2 is outside the plan"),
            (Message("targets", 1, good.fields), "round 2 is outside the plan"),
            (Message("targets", 0, {"sums": 513}), "the plan allows"),
            (Message("progress", 0), "outside the plan"),
            (Message("progress", 101), "outside the plan"),
            (Message("labels"), "unknown kind"),
            (Message("step"), "unknown kind"),
        ]
        refuse_all(rig, client, cases)
        stale = rig.handle(client, with_fields(good, key=1))
        assert (stale.fields, stale.tensors) == ({"new_key": True}, {})
        assert not any(rig.server.releases.charged.values())

        answer = rig.handle(client, good)
        cases = [
            (with_word(good, "request", 1), "answered for another request"),
            (with_fields(good, key=1), "answered for another request"),
            (Message("targets", 0, good.fields), "answered only once"),
        ]
        refuse_all(rig, client, cases)
        assert content(rig.handle(client, good)) == content(answer)
        assert rig.talk().finish()["parties"][client]["steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", CHANNELS)
def test_bad_scores_are_refused_and_change_nothing(start, settings):
    with start(settings).until(0, "scores") as rig:
        client, good = rig.held
        scores, rounds = good.tensors["scores"], rig.side.terms.rounds
        other_channel = "sums" if rounds == 1 else "labels"
        cases = [
            (changed(good, scores=scores[1:]), f"must hold {len(scores)} bytes"),
            (changed(good, scores=scores.repeat(2)), "for its 200 rows"),
            (changed(good, scores=scores.float()), "as bytes"),
            (dataclasses.replace(good, step=1), "outside the plan"),
            (Message("final", rounds, USAGE), "must follow the last round's scores"),
            (Message(other_channel), "unknown kind"),
        ]
        refuse_all(rig, client, cases)
        rig.talk()
        cases = [
            (changed(good, scores=~scores), "cannot be replaced"),
            (dataclasses.replace(good, step=rounds), "outside the plan"),
        ]
        refuse_all(rig, client, cases)
        rig.finish()
        codes = rig.clients[client].side.codes.float()
        place = list(rig.clients).index(client)
        assert np.corrcoef(rig.side.inputs[:, place], codes[:, 0])[0, 1] == pytest.approx(1)


@pytest.mark.seal
def test_rows_whose_sums_would_overflow_are_refused_before_a_ledger_exists(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(packing, "_CAPACITY", 140)
    with start(ENCRYPTED) as rig, pytest.raises(InputError, match=r"140 rows.*Train on fewer rows"):
        rig.talk()
    assert not list(tmp_path.glob("run/server/ledger*"))


def test_a_server_refuses_a_client_whose_cap_is_below_its_config(start):
    with start(RANDOMISED | {"sealed.bits": 6}).until(0, "offer") as rig:
        client, offer = rig.held
        with pytest.raises(Refusal, match=r"6 bits a row, above its cap of 5.*cannot raise it"):
            rig.handle(client, with_fields(offer, bits_per_row=5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "asked", "why"),
    [
        ({}, {"bits": 11}, "11 bits a row, above its cap of 10"),
        ({}, {"outputs": 100, "scores": 4, "bits": 3}, "12 bits a row, above its cap of 10"),
        ({"sealed.bits": 8}, {"outputs": 100, "scores": 2}, "16 bits a row, above its cap of 10"),
        ({"sealed.bits": 3}, {"bits": 4}, "sealed.bits = 4, above its cap of 3"),
        ({"sealed.max_bits_per_row": 2}, {"bits": 3}, "3 bits a row, above its cap of 2"),
        ({}, {"rounds": 2, "bits": 5}, "do not fit .* rounds"),
        ({}, {"scores": 2, "bits": 5}, "do not fit .* scores"),
        ({}, {"labels": "encrypted"}, 'asks for sealed.labels = "encrypted"'),
        ({}, {"method": "frozen"}, "not for the sealed protocol"),
        ({}, {"method": None}, "not for the sealed protocol"),
        ({}, {"counts": {"train": 1, "validation": 0, "test": 199}}, "do not fit .* counts"),
    ],
)
def test_a_client_sends_nothing_to_a_server_that_ignores_its_offer(
    start, tmp_path, own, asked, why
):
    with start(RANDOMISED | own) as rig:
        sent = mislead(rig, "offer", lambda answer: with_fields(answer, **asked))
        with pytest.raises((InputError, ProtocolError), match=why):
            rig.talk()
    assert set(sent) == {"hello", "ids", "rows", "offer"}
    assert [path.name for path in (tmp_path / "run/bank").iterdir()] == ["lock"]


def test_a_cap_that_was_lowered_since_the_run_holds_for_prediction(start, tmp_path):
    with start(RANDOMISED) as rig:
        rig.talk().finish()
    with pytest.raises(InputError, match="above its cap of 2"):
        dpzv.predict(tmp_path / "run", make_frames(50)[1], settings={"sealed.max_bits_per_row": 2})


@pytest.mark.seal
def test_a_server_gets_few_requests_by_claiming_restarts_even_if_the_client_restarts(tmp_path):
    sent = []
    for resume in False, True:
        with Rig(tmp_path, ENCRYPTED, make_frames(200), resume=resume) as rig:
            handle = rig.handle

            def claim_a_restart(client, message, handle=handle):
                if (client, message.kind) != ("bank", "sums"):
                    return handle(client, message)
                sent.append(content(message))
                return Message("sums", 0, {"new_key": True})

            rig.handle = claim_a_restart
            with pytest.raises(RunError, match="changed its key 8 times"):
                rig.talk()
    assert len(set(sent)) == 8


@pytest.mark.slow
@pytest.mark.seal
@pytest.mark.parametrize(
    ("kind", "alter", "why"),
    [
        ("targets", lambda a: with_word(a, "targets", 2**63), "below its modulus"),
        ("targets", lambda a: with_word(a, "key", 0), "some words are zero"),
        ("targets", lambda a: changed(a, key=a.tensors["key"][1:]), "words of shape"),
        ("sums", lambda a: with_word(a, "answer", 2**46), "below its modulus"),
        ("sums", lambda a: changed(a, answer=a.tensors["answer"][1:]), "words of shape"),
        ("hello", lambda a: with_fields(a, next_step=1), "older copy"),
        ("hello", lambda a: with_fields(a, finished=True), "older copy"),
    ],
)
def test_a_client_names_what_is_wrong_in_an_answer_and_sends_no_score(start, kind, alter, why):
    with start(ENCRYPTED) as rig:
        sent = mislead(rig, kind, alter)
        with pytest.raises(ProtocolError, match=why):
            rig.talk()
    assert "scores" not in sent


@pytest.mark.parametrize("label", [2.0, -1.0, 0.5, float("nan")])
def test_a_client_takes_only_classes_for_labels(start, label):
    with start(RANDOMISED) as rig:
        mislead(rig, "labels", lambda answer: with_word(answer, "labels", label))
        with pytest.raises(ProtocolError, match="whole numbers below 2"):
            rig.talk()


@pytest.mark.seal
def test_a_client_is_warned_that_a_seed_in_its_config_gives_its_masks_away(start, logs):
    with start(ENCRYPTED | {"privacy.insecure_noise_seed": 0}).until(0, "targets"):
        assert "makes the masks of client" in logs.text


def test_without_seal_encrypted_is_explained_and_randomised_works(start, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "seal", None)
    with pytest.raises(InputError, match=r'needs the package seal-python.*"randomised"'):
        start(ENCRYPTED)
    with start(RANDOMISED) as rig:
        assert rig.talk().finish()["test"]["auc"] > 0.9
