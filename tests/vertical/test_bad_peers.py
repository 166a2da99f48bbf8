"""What a party makes of a peer's bad messages, and what such messages can get out of a server."""

import copy
import dataclasses
import math
import random
from types import SimpleNamespace

import pytest
import torch
from federations import make_frames
from harness import Rig

from dpzv.runs.usage import Usage
from dpzv.transport import codec
from dpzv.transport.messages import Message, ProtocolError, Refusal, as_octets, key_tensors
from dpzv.vertical.joint_prediction import PredictionServer
from dpzv.vertical.matching import Matching, send_keys

KEYS = [f"m{number:03}" for number in range(60)]
SHORT = {"train.steps": 2, "head.steps": 2, "privacy.epsilon": math.inf}
OFFER = {"width": 2, "columns": 4, "features": 4} | dict.fromkeys(
    ("per_unit", "trainable", "fitted"), True
)


@pytest.fixture
def psi():
    return pytest.importorskip("private_set_intersection.python", reason='needs the "psi" extra')


def respond(psi, matching, alter):
    """An honest client's IDs, with `alter` applied to the points of its response."""
    client = send_keys(KEYS, True)
    next(client)
    message = client.send(matching.blinded)
    points = list(psi.Response.FromString(message.octets("response")).encrypted_elements)
    strangers = psi.client.CreateWithNewKey(True).CreateRequest([key + "?" for key in KEYS])
    response = psi.Response(encrypted_elements=alter(points, list(strangers.encrypted_elements)))
    return Message("ids", 0, {}, {**message.tensors, "response": octets(response)})


def octets(proto):
    return as_octets(proto.SerializeToString())


@pytest.mark.parametrize(
    ("alter", "rows"),
    [
        (lambda points, strangers: points, 60),
        (lambda points, strangers: points[:24] + strangers[24:], 24),
        (lambda points, strangers: (points[:24] + strangers[24:])[::-1], 24),
    ],
    ids=["honest", "partly garbage", "reordered"],
)
def test_the_rows_that_a_response_gets_do_not_depend_on_the_files_order(psi, alter, rows):
    seen = []
    for keys in KEYS, KEYS[::-1], random.Random(0).sample(KEYS, 60):
        matching = Matching(keys, True)
        spec = SimpleNamespace(offers=["bank"], terms=SimpleNamespace(run="run"))
        server = PredictionServer(spec, {}, matching)
        hello = {"protocol": 1, "purpose": "predict", "settings": {}}
        server.handle("bank", Message("hello", fields=hello))
        server.handle("bank", respond(psi, matching, alter))
        seen.append(server.handle("bank", Message("rows")).keys())
        assert server.asked["bank"] == seen[-1]
    assert seen[0] == seen[1] == seen[2]
    assert len(seen[0]) == rows


@pytest.mark.parametrize(
    "alter",
    [
        lambda points, strangers: points[:24],
        lambda points, strangers: [],
        lambda points, strangers: points + strangers[:1],
        lambda points, strangers: points[:1] * 60,
        lambda points, strangers: [b"\xff" * 33, *points[1:]],
        lambda points, strangers: [b"", *points[1:]],
    ],
    ids=["short", "empty", "long", "repeated", "off the curve", "an empty point"],
)
def test_a_response_must_answer_each_blinded_id_once(psi, alter):
    matching = Matching(KEYS, True)
    with pytest.raises(ProtocolError, match="blinded IDs"):
        matching.receive("bank", respond(psi, matching, alter))
    assert not matching.overlaps


def test_a_filter_that_claims_every_id_is_refused(psi):
    matching = Matching(KEYS, True)
    message = respond(psi, matching, lambda points, strangers: points)
    setup = psi.ServerSetup(bloom_filter={"num_hash_functions": 1, "bits": b"\xff" * 8})
    with pytest.raises(ProtocolError, match="'setup' are malformed"):
        matching.receive("bank", Message("ids", 0, {}, {**message.tensors, "setup": octets(setup)}))


def test_all_that_clients_are_sent_is_the_same_for_any_order_of_the_servers_file(tmp_path):
    server, clients = make_frames()
    # Words that are equally common, so that a tie could be broken by their order in the file.
    server["kind"] = [f"k{row % 40}" for row in range(len(server))]
    orders = server.sort_values("y"), server.sort_values("y").iloc[::-1]
    settings, sent = SHORT | {"privacy.insecure_noise_seed": 1}, []
    for number, table in enumerate(orders):
        with Rig(tmp_path / str(number), settings, (table, clients)) as rig:
            answers = [answer for _, _, answer in rig.talk().transcript]
        answers = [dataclasses.replace(a, fields={**a.fields, "run": ""}) for a in answers]
        sent.append(list(map(codec.encode, answers)))
    assert sent[0] == sent[1]


@pytest.mark.parametrize(
    "content",
    [b"[[],[]]", b'{"a":1}', b'"ab"', b"[1]", b'["a","a"]', b'["\\ud800"]', b'["a",]', b"\xff"],
)
def test_keys_must_be_distinct_texts(content):
    with pytest.raises(ProtocolError, match="distinct texts"):
        Message("ids", tensors={"keys": as_octets(content)}).keys()


def test_any_text_passes_as_a_key():
    keys = ['m"', "m\\", 'm\\",', "m[é]\n", "m😀", ""]
    assert Message("ids", tensors=key_tensors(keys)).keys() == keys


def test_bad_messages_are_refused_and_the_run_still_finishes(tmp_path):
    with Rig(tmp_path, SHORT | {"method": "dpzv"}) as rig:
        rig.until(0, "ids")
        hello = rig.transcript[0][1]
        for message, why in [
            (Message("rows"), "send its IDs before"),
            (Message("bye", 7), "must have the step 0"),
            (Message("hello", 0, hello.fields | {"protocol": True}), "'protocol'"),
            (Message("hello", 0, hello.fields | {"run": "r" * 65}), "'run'"),
        ]:
            with pytest.raises(ProtocolError, match=why):
                rig.server.handle("bank", message)
        rig.until(0, "offer")
        for name, value in [
            ("features", 10**400),
            ("columns", 2**40),
            ("columns", -1),
            ("width", 0),
            ("width", "2"),
            ("width", 2.5),
            ("width", True),
            ("fitted", "yes"),
        ]:
            with pytest.raises(ProtocolError, match=f"malformed: '{name}'"):
                rig.server.handle("bank", Message("offer", 0, OFFER | {name: value}))
        with pytest.raises(Refusal, match="no trainable weights"):
            rig.server.handle("bank", Message("offer", 0, OFFER | {"trainable": False}))
        rig.talk()
        assert [rig.side.steps(name) for name in rig.clients] == [(2, 0)] * 2


@pytest.mark.parametrize(
    "wrong",
    [
        {"pid": -1},
        {"peak_memory_bytes": 10**400},
        {"peak_cuda_bytes": 2**60},
        {"upload_epsilon": math.nan},
        {"upload_delta": 1.0},
    ],
)
def test_usage_is_bounded(wrong):
    usage = {"pid": 1, "device": "cpu", "peak_memory_bytes": 0}
    assert Message("final", 0, usage).parse(Usage).peak_memory_bytes == 0
    with pytest.raises(ProtocolError, match=next(iter(wrong))):
        Message("final", 0, usage | wrong).parse(Usage)


BAD_ANSWERS = [
    ("rows", "train", 10**18, "counts of rows"),
    ("rows", "test", "7", "'test'"),
    ("offer", "run", "../\x1b", "'run'"),
    ("offer", "method", "other", "method"),
    ("offer", "directions", 10**9, "directions"),
    ("offer", "rate", 1e300, "rate"),
    ("offer", "start_gain", 1e300, "start_gain"),
    ("offer", "evaluations", [10**9], "evaluations"),
    ("offer", "evaluated_rows", 10**9, "evaluated_rows"),
    ("offer", "plan.clients", ["bank", "\x1b[2J"], "plan.clients"),
    ("offer", "plan.delta", -1.0, "plan.delta"),
    ("offer", "plan.head_steps", 10**18, "plan.head_steps"),
    ("offer", "plan.schedule.rows", 10**12, "schedule.rows"),
    ("offer", "plan.schedule.batches", 10**12, "schedule.batches"),
    ("offer", "plan.schedule.steps", 10**18, "schedule.steps"),
    ("offer", "plan.schedule.seed", 10**18, "schedule.seed"),
    ("hello", "filled", 1, "'filled'"),
    ("hello", "next_step", 3, "at step 3 of 2"),
    ("hello", "finished", True, "applied 0 of 2 steps"),
]


def test_a_client_names_what_is_wrong_in_a_servers_answer(tmp_path):
    with Rig(tmp_path / "honest", SHORT) as rig:
        answers = {answer.kind: answer for _, _, answer in rig.until(0, "fill").transcript}

    def converse(client, answers):
        conversation = client.converse()
        request = next(conversation)
        while True:
            request = conversation.send(answers[request.kind])

    with Rig(tmp_path / "misled", SHORT) as rig:
        for kind, path, value, why in BAD_ANSWERS:
            place = fields = copy.deepcopy(answers[kind].fields)
            *parents, name = path.split(".")
            for parent in parents:
                place = place[parent]
            place[name] = value
            bad = dataclasses.replace(answers[kind], fields=fields)
            with pytest.raises(ProtocolError, match=why):
                converse(rig.clients["bank"], answers | {kind: bad})
        first, *rest = codec.encode(Message("rows", 0, {}, {"keys": torch.zeros(2**25).byte()}))
        with pytest.raises(ProtocolError, match="the plan allows"):
            codec.decode(first, iter(rest), rig.clients["bank"].limit)
