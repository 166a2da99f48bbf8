"""A client's page, and the count of bytes behind it."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from federations import make_frames
from harness import Rig
from pages import AWKWARD, Page

from dpzv.errors import InputError
from dpzv.report.writing import is_clients, write_report
from dpzv.serving.ledger import ServingLedger
from dpzv.text import size
from dpzv.transport import codec
from dpzv.transport.memory import exchange
from dpzv.transport.messages import Message
from dpzv.vertical.traffic_log import TRAFFIC_FILE, TrafficLog, read_traffic

STORED = Path(__file__).parents[1] / "release" / "9ee87c9" / "stored"
PROTOCOLS = {
    "open": {},
    "randomised": {"method": "sealed", "sealed.labels": "randomised", "sealed.bits": 5},
    "encrypted": {"method": "sealed", "sealed.labels": "encrypted", "sealed.bits": 5},
}


def frames():
    server, clients = make_frames(200)
    server["y"] = server["y"].map({"yes": "defaulted", "no": "repaid"})
    clients["bank"] = clients["bank"].rename(columns={"x1": AWKWARD}).assign(same=1)
    return server, clients


def page_of(folder, out=None):
    return Page(write_report(folder, out), "that client")


def counted_by_server(rig):
    traffic = codec.Traffic()
    exchange(rig, list(rig.clients.values()), traffic)
    return dict(traffic.up["bank"]), dict(traffic.down["bank"])


def counted_by_client(folder):
    own = read_traffic(folder)
    return tuple({kind: t.bytes for kind, t in way.items()} for way in (own.sent, own.received))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_client_alone_reports_the_bytes_that_the_server_counted(tmp_path, protocol):
    if protocol == "encrypted":
        pytest.importorskip("seal")
    with Rig(tmp_path / "run", PROTOCOLS[protocol], frames()) as rig:
        up, down = counted_by_server(rig)
    shutil.move(tmp_path / "run/bank", tmp_path / "own/bank")
    assert counted_by_client(tmp_path / "own/bank") == (up, down)
    page = page_of(tmp_path / "own")
    assert f"Sent|{size(sum(up.values()))}|in all|Received|{size(sum(down.values()))}|" in page.text
    assert "the server received every ID" in page.text
    assert re.search(rf"\|{re.escape(AWKWARD)}\|number\|[\d.]+%\|", page.text)
    assert "|same|not used: " in page.text
    assert not re.search("defaulted|repaid|AUC|accuracy|telecom.csv", page.text)
    if protocol == "open":
        assert page.alarms == 1
        assert "Last embeddings|2 numbers|200|2|" in page.text
    else:
        assert page.alarms == 0
        assert f"Rounded scores|5 bits|200|1|{size(up['scores'])}|" in page.text


def test_online_scoring_is_counted_by_id_and_version(tmp_path):
    with Rig(tmp_path, PROTOCOLS["randomised"], frames()) as rig:
        rig.talk()
    assert "has done no online scoring" in page_of(tmp_path / "bank").text
    ledger = ServingLedger(tmp_path / "bank", 3, lambda: "2025-01-31")
    ledger.charge(["ma", "mb", "mc", "md"], [b"first", b"first", None, b"first"])
    ledger.charge(["ma"], [b"second"])
    ledger.close()
    text = page_of(tmp_path / "bank").text
    assert "asked about 3 IDs, and got an upload for 2 of them" in text
    assert "at most 10 bits for one ID, and 15 in all" in text
    assert "|2025-01-31|3|3|1|" in text


def test_the_count_lasts_across_a_resume_and_a_torn_line(tmp_path):
    with Rig(tmp_path, {"train.batch_size": 70}, frames()) as rig:
        rig.until(2)
    before = counted_by_client(tmp_path / "bank")
    assert "has not finished" in page_of(tmp_path / "bank").text
    with (tmp_path / "bank" / TRAFFIC_FILE).open("a") as file:
        file.write('{"way": "se')
    with Rig(tmp_path, {"train.batch_size": 70}, frames(), resume=True) as rig:
        later = counted_by_server(rig)
    for whole, first, second in zip(
        counted_by_client(tmp_path / "bank"), before, later, strict=True
    ):
        assert min(first["step"], second["step"]) > 0
        assert whole == {kind: first.get(kind, 0) + second.get(kind, 0) for kind in first | second}
    text = page_of(tmp_path / "bank").text
    assert "lacks 1 line that could not be read" in text
    assert "has not finished" not in text


@pytest.mark.parametrize("rows", [0, 1, 31, 32, 4096, 2**18, 2**18 + 1])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "packed4"])
def test_a_messages_size_is_known_without_encoding_it(rows, precision):
    message = Message("step", 300, {"batch": "é"}, {"embeddings": torch.ones(rows, 1)}, precision)
    first, *rest = frames = codec.encode(message)
    expected = sum(len(frame) + 5 for frame in frames)
    assert codec.wire_size(message) == expected
    assert codec.decode(first, iter(rest), lambda kind: rows).size == expected


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ("finished/bank", "Sent about a row|22|"),
        ("unfinished/bank", "has not finished"),
        ("upload-noise/bank", "under this client's own noise"),
        ("backbone/desk", "Last embeddings"),
        ("cnn/client1", "Training steps"),
    ],
)
def test_a_released_folder_gets_what_can_be_known(tmp_path, run, text):
    page = page_of(STORED / run, tmp_path / "page.html")
    assert text in page.text
    assert "holds no count of bytes" in page.text
    assert "This folder does not say which" in page.text


def test_a_prediction_from_a_released_folder_starts_a_count(tmp_path):
    def conversation():
        yield Message("predict", tensors={"embeddings": torch.ones(24, 2)})

    log = TrafficLog("bank", shutil.copytree(STORED / "finished/bank", tmp_path / "bank"))
    next(log.counting(conversation(), lambda: 24))
    log.close()
    text = page_of(tmp_path).text
    assert "Joint prediction|2 numbers|24|1|" in text
    assert "The count began after the run did" in text


def test_a_count_that_cannot_be_written_warns_once_and_stops_nothing(tmp_path, caplog):
    talk = TrafficLog("bank", tmp_path / "gone").counting(Message(kind) for kind in "ab")
    assert [next(talk).kind, talk.send(Message("a")).kind] == ["a", "b"]
    assert caplog.text.count("will count too few bytes") == 1


def test_a_folder_that_names_no_one_client_is_refused(tmp_path):
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    assert (is_clients(run), is_clients(run / "bank")) == (False, True)
    with pytest.raises(InputError, match="the server's own folder"):
        write_report(run / "server")
    for name in "bank", "telecom":
        shutil.move(run / name, tmp_path / "two" / name)
    with pytest.raises(InputError, match=r"several clients.*bank.*telecom"):
        write_report(tmp_path / "two")
    for name, content in (TRAFFIC_FILE, ""), ("run.json", '{"format_version": 1}'):
        (tmp_path / "two/bank" / name).write_text(content)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            write_report(tmp_path / "two/bank")
