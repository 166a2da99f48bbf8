"""The parties together: scores, outages, caps, and what travels."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from threads import DEADLINE, Relay, background, until

from dpzv.errors import InputError
from dpzv.serving.client import Responder
from dpzv.serving.ledger import read_counts
from dpzv.transport.grpc_client import Stream
from dpzv.transport.messages import HELLO, SERVE, Message, ProtocolError, as_octets
from dpzv.vertical.handshake import Hello


def assert_same(scores, table):
    assert [row["id"] for row in scores] == list(table["id"])
    predictions = [row["prediction"] for row in scores]
    if scores[0]["probabilities"]:
        assert predictions == list(table["prediction"])
    else:
        assert predictions == pytest.approx(list(table["prediction"]), abs=1e-5)
    if "missing_at" in table:
        assert [" ".join(row["missing_at"]) for row in scores] == list(table["missing_at"])
    for row, expected in zip(
        scores, table.filter(like="probability_").to_dict("records"), strict=False
    ):
        given = {f"probability_{name}": value for name, value in row["probabilities"].items()}
        assert given == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sealed", "open"])
def test_scores_equal_those_of_predict_in_one_request_or_in_many_at_once(make_parties, method):
    parties = make_parties(method)
    parties.rows[1]["region"] = parties.tables["server"].loc[1, "region"] = "never seen"
    parties.tables["server"].to_csv(parties.file("server"), index=False)
    parties.start_all()
    expected, scores = parties.predict(), parties.score(parties.rows)
    assert_same(scores, expected)
    assert set(scores[0]) == {"id", "prediction", "probabilities", "missing_at"}
    assert [scores[row]["missing_at"] for row in (0, 3, 5)] == [[], ["bank"], ["bank", "telecom"]]
    with ThreadPoolExecutor(8) as callers:
        singly = list(callers.map(lambda row: parties.score([row])[0], parties.rows))
    assert_same(singly, expected)
    assert_same(parties.score([parties.rows[2]] * 2), expected.loc[[2, 2]])
    assert parties.score([]) == []


@pytest.mark.slow
def test_a_regression_gives_values_with_their_explanations(make_parties):
    parties = make_parties(**{"server.label_range": [0.0, 5.0]})
    parties.start_all(explain=True)
    scores, expected = parties.score(parties.rows), parties.predict(explain=True)
    assert_same(scores, expected)
    assert scores[0]["probabilities"] == {}
    shares = [row["explanation"]["contribution_bank"] for row in scores]
    assert shares == pytest.approx(list(expected["contribution_bank"]), abs=1e-4)


def test_the_private_head_has_no_fallback(parties):
    parties.start_all(head="private")
    scores = parties.score(parties.rows)
    assert scores[3] == {
        "id": "c00003",
        "prediction": None,
        "probabilities": {},
        "missing_at": ["bank"],
    }
    complete = [row for row in scores if not row["missing_at"]]
    assert_same(complete, parties.predict(head="private", missing="skip"))


def test_parties_come_and_go_in_any_order(parties):
    parties.start("telecom")
    parties.start("server")
    parties.until(bank="down", telecom="up")
    assert_same(parties.score(parties.rows), parties.predict(["server", "telecom"]))
    parties.start("bank")
    parties.stop("server")
    parties.start("server")
    parties.until(bank="up", telecom="up")
    assert_same(parties.score(parties.rows), parties.predict())
    parties.stop("bank", "telecom")
    assert_same(parties.score(parties.rows), parties.predict(["server"]))


def test_a_slow_client_is_passed_over_until_it_catches_up(parties, monkeypatch):
    reply, go_on, asked = Responder.reply, threading.Event(), []

    def slowly(responder, keys):
        asked.append(keys)
        go_on.wait(DEADLINE)
        return reply(responder, keys)

    monkeypatch.setattr(Responder, "reply", slowly)
    parties.start("server", {"serve.deadline": 0.5})
    parties.start("bank")
    parties.until(bank="up")
    alone, with_bank = parties.predict(["server"]), parties.predict(["server", "bank"])
    assert_same(parties.score(parties.rows[:1]), alone[:1])
    parties.until(bank="slow")
    assert_same(parties.score(parties.rows[1:2]), alone[1:2])
    go_on.set()
    until(lambda: parties.score(parties.rows[2:3])[0]["missing_at"] == ["telecom"])
    assert_same(parties.score(parties.rows[2:3]), with_bank[2:3])  # not the late reply's
    assert ["mc00001"] not in asked


def test_a_replaced_file_is_served_without_a_restart_and_counted_as_a_new_version(parties):
    parties.start_all()
    before = parties.score(parties.rows)
    changed = parties.tables["bank"].copy()
    changed.loc[0, "x1"] += 9
    changed.loc[3] = ["c00003", 1, 2, 3, 4]
    changed.to_csv(parties.file("bank"), index=False)
    until(lambda: (scores := parties.score(parties.rows)) != before and not scores[3]["missing_at"])
    assert_same(parties.score(parties.rows), parties.predict())
    counts = read_counts(parties.out / "bank")
    assert (counts.ids, counts.ids_held, counts.versions, counts.most_versions) == (40, 39, 40, 2)


def test_a_clients_cap_outlasts_its_restart(parties, caplog):
    cap = {"serve.max_ids_per_day": 4}
    parties.start_all(cap)
    parties.score(parties.rows[:4])  # the bank lacks one of them, which counts too
    parties.stop("bank", "telecom")
    parties.until(bank="down", telecom="down")
    parties.start("bank", cap)
    parties.start("telecom")
    parties.until(bank="up", telecom="up")
    missing = [row["missing_at"] for row in parties.score([parties.rows[6], parties.rows[0]])]
    assert missing == [["bank"], []]
    assert read_counts(parties.out / "bank").days[-1][1:] == (4, 3, 1)
    assert "serve.max_ids_per_day" in caplog.text


def test_clients_get_sorted_keys_alone_and_no_log_gets_a_cell_or_an_id(parties, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    rows = [parties.rows[9] | {"region": "atlantis"}, parties.rows[0] | {"id": "stranger"}]
    parties.start("server")
    with Relay(parties.endpoint.address) as relay:
        parties.start("bank", endpoint=relay.endpoint)
        parties.until(bank="up")
        assert parties.post([parties.rows[7] | {"income": "atlantis"}]).status_code == 422
        parties.score(rows[::-1])
        parties.stop("bank", "server")
    assert b'["mc00009","mstranger"]' in relay.down
    assert b"c00007" not in relay.down
    assert b"atlantis" not in relay.down
    written = caplog.text + "".join(capfd.readouterr())
    assert "answered 1 request for 2 rows" in written
    assert not any(word in written for word in ("atlantis", "stranger", "c00009", "c00007"))
    assert b"stranger" not in (parties.out / "bank" / "served.sqlite").read_bytes()


@pytest.fixture
def stream(parties):
    """The bank's link, driven by hand."""
    parties.start("server")
    with closing(Stream(parties.endpoint.address, "bank", None, DEADLINE)) as stream:
        yield lambda message: stream.ask(message, lambda kind: 2**20)


def hello(parties, **changes):
    run = json.loads((parties.out / "bank" / "run.json").read_text())["enrolment"]["terms"]["run"]
    fields = Hello(purpose="serve", settings={}, run=run).model_dump()
    return Message(HELLO, fields=fields | changes)


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"purpose": "predict"}, "started to serve and the client to predict"),
        ({"run": "other"}, "another run"),
        ({"run": None}, "must name its run"),
    ],
)
def test_a_client_with_other_business_is_refused(parties, stream, changes, refusal):
    with pytest.raises((InputError, ProtocolError), match=refusal):
        stream(hello(parties, **changes))


@pytest.mark.parametrize(
    ("statuses", "scores", "refusal"),
    [
        (b"\3", 0, "0, 1 or 2"),
        (b"\0\0", 0, "0, 1 or 2"),
        (b"\1", 0, "bytes of 'scores'"),
        (b"\1", 1000, "the plan allows"),
    ],
)
def test_a_malformed_reply_ends_the_link_and_the_row_falls_back(
    parties, stream, statuses, scores, refusal
):
    stream(hello(parties))
    request = background(parties.score, parties.rows[:1])
    question = stream(Message(SERVE))
    assert (question.keys(), question.fields, [*question.tensors]) == (["mc00000"], {}, ["keys"])
    tensors = {"statuses": as_octets(statuses), "scores": torch.zeros(scores, dtype=torch.uint8)}
    with pytest.raises(ProtocolError, match=refusal):
        stream(Message(SERVE, tensors=tensors))
    assert request.result(DEADLINE)[0]["missing_at"] == ["bank", "telecom"]
