"""A serving client alone: its file, its refusals, and servers that it cannot use."""

import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from threads import DEADLINE, background

from dpzv.errors import InputError
from dpzv.serving import ledger, uploads
from dpzv.serving.client import Responder
from dpzv.serving.ledger import ServingLedger
from dpzv.serving.questions import MOST_KEYS, pack_question
from dpzv.serving.uploads import Uploads, WatchedFile
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import HELLO, Message, ProtocolError
from dpzv.vertical.serve import listening


@pytest.fixture
def watched(parties):
    return WatchedFile(parties.config(), "bank", parties.out, parties.file("bank"))


def settle(watched):
    watched.refresh()
    watched.refresh()
    return watched.uploads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-3]), "stops within a line"),
        (lambda file: file.write_text("".join(file.read_text().splitlines(True)[:9])), "shrunk"),
        (lambda file: file.write_text(file.read_text().replace("x2", "z")), "no column 'x2'"),
        (lambda file: file.write_bytes(b"PAR1\x15\x04"), "Parquet"),
        (lambda file: file.write_bytes(b""), "empty"),
        (lambda file: file.unlink(), "no such file"),
    ],
)
def test_a_bad_file_leaves_the_old_rows_until_it_is_mended(
    parties, watched, caplog, spoil, warning
):
    old = watched.uploads
    spoil(parties.file("bank"))
    assert settle(watched) is settle(watched) is old
    assert caplog.text.count("the earlier rows stay in use") == 1
    assert warning in caplog.text
    parties.tables["bank"][1:].to_csv(parties.file("bank"), index=False)
    assert len(settle(watched).rows) == 37


def test_a_smaller_file_is_used_once_it_has_rested_or_at_once_if_it_was_renamed(
    parties, watched, monkeypatch
):
    parties.tables["bank"][:20].to_parquet(beside := parties.folder / "beside")
    beside.replace(parties.file("bank"))
    assert len(settle(watched).rows) == 20
    monkeypatch.setattr(uploads, "_SHRUNK_SECONDS", 0)
    parties.tables["bank"][:5].to_csv(parties.file("bank"), index=False)
    assert [len(settle(watched).rows) for _ in range(2)] == [20, 5]


def test_answers_go_on_during_a_load_and_a_file_that_grew_meanwhile_is_read_again(
    parties, watched, monkeypatch
):
    compute, loading, go_on, old = (
        Uploads.compute,
        threading.Event(),
        threading.Event(),
        watched.uploads,
    )

    def slowly(*source):
        found = compute(*source)
        loading.set()
        go_on.wait(DEADLINE)
        return found

    monkeypatch.setattr(Uploads, "compute", slowly)
    parties.tables["bank"][:-1].to_csv(parties.file("bank"), index=False)
    load = background(settle, watched)
    assert loading.wait(DEADLINE)
    with closing(ServingLedger(parties.folder, None)) as count:
        assert Responder("bank", watched, count).reply(["mc00039"]).statuses == b"\1"
    parties.tables["bank"].to_csv(parties.file("bank"), index=False)
    go_on.set()
    assert load.result(DEADLINE) is old
    assert settle(watched) is not old


def test_a_declined_id_looks_the_same_held_or_not_and_none_leaves_uncounted(
    parties, watched, monkeypatch, caplog
):
    monkeypatch.setattr(ledger, "_BUSY_SECONDS", 0.01)
    with closing(ServingLedger(parties.folder, 2)) as count:
        responder = Responder("bank", watched, count)
        with closing(sqlite3.connect(count.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            reply = responder.reply(["mc00000"])
        assert (reply.statuses, len(reply.uploads)) == (b"\2", 0)
        assert "cannot be counted" in caplog.text
        reply = responder.reply(["mc00000", "mc00003", "mc00004", "mc00005"])
        assert (reply.statuses, len(reply.uploads)) == (b"\1\0\2\2", 1)


def refusal(parties, **options):
    error = parties.start("bank", **options).exception(DEADLINE)
    del parties.running["bank"]
    return error


@pytest.mark.slow
def test_upload_noise_refuses_to_serve_whether_the_config_or_the_run_has_it(make_parties):
    columns = {f"x{number}": {"range": [-5.0, 5.0]} for number in range(4)}
    stated = {f"clients.{name}.columns": columns for name in ("bank", "telecom")}
    parties = make_parties("open", **stated, **{"upload.epsilon": 5.0, "model.init": "random"})
    before = {path: path.read_bytes() for path in (parties.out / "bank").iterdir()}
    for settings in {}, {"upload.epsilon": float("inf")}:
        assert "has upload.epsilon, so it cannot --serve" in str(
            refusal(parties, settings=settings)
        )
    assert {path: path.read_bytes() for path in (parties.out / "bank").iterdir()} == before


def against(parties, handle):
    service = SimpleNamespace(limit=lambda client, kind: 0, handle=handle)
    with listening(service, ["bank"], Traffic(), parties.endpoint.address, None):
        return refusal(parties)


def test_a_server_of_an_earlier_release_is_named_as_such(parties):
    def handle(client, message):
        raise ProtocolError("the fields of a 'hello' message are malformed")

    error = against(parties, handle)
    assert isinstance(error, InputError)
    assert "a release of dpzv without --serve" in str(error)


@pytest.mark.parametrize(
    ("keys", "cause"), [(["ma", "ma"], "distinct"), ([*map(str, range(MOST_KEYS + 1))], "4096")]
)
def test_a_malformed_question_gets_no_reply(parties, keys, cause):
    def handle(client, message):
        return Message(HELLO) if message.kind == HELLO else pack_question(keys)

    assert cause in str(against(parties, handle))
    assert ledger.read_counts(parties.out / "bank").ids == 0
