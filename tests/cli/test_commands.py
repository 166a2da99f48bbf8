"""Commands that need no second process, run in this one."""

import csv
import json
import re
import sys

import pytest
from federations import make_frames, require_data

from dpzv.config import load_config


def test_privacy_answers_both_ways_and_shows_the_published_claim(dpzv):
    shown = dpzv("privacy --epsilon 1 --rows 60000 --batch-size 64")
    assert float(re.search(r"true ε of those replies is ([\d.]+\d)", shown)[1]) == pytest.approx(
        68, abs=1
    )
    replies, head = (
        re.search(rf"^{name} +([\d.]+)", shown, re.M)[1] for name in ("replies", "head")
    )
    back = dpzv(
        f"privacy --noise-multiplier {replies} --head-noise-multiplier {head} --batch-size 64"
    )
    assert float(re.search(r"True ε = ([\d.]+)", back)[1]) == pytest.approx(1, abs=2e-3)
    assert "True ε = 4.377" in dpzv("privacy --noise-multiplier 10 --clients 5 --epochs 5")


@pytest.mark.parametrize("options", ["", "--epsilon nan", "--epsilon 0", "--noise-multiplier nan"])
def test_privacy_refuses_bad_options(dpzv, options):
    assert dpzv(f"privacy {options}", code=2).startswith("error: ")


def test_init_cuts_titanic_and_check_explains_each_column(dpzv, tmp_path):
    table = require_data("titanic") / "train.csv"
    line = f"init {table} --id passengerid --label survived --cut 2 --out cut/run.toml"
    dpzv(line)
    shown = dpzv("check cut/run.toml")
    for pattern in (
        r"891 in the overlap",
        r"Name +dropped +\S",
        r"Sex +category",
        "wide enough",
        "frozen",
    ):
        assert re.search(pattern, shown)
    assert not list(tmp_path.rglob("ledger*"))
    assert "never overwritten" in dpzv(line, code=2)


def test_init_cuts_adult_as_published_without_header_or_id(dpzv, tmp_path):
    header = ",".join([f"c{n}" for n in range(14)] + ["income"])
    dpzv(f"init {require_data('adult') / 'adult.test'} --header {header} --label income --cut 2")
    assert load_config(tmp_path / "dpzv.toml").client_names == ("client1", "client2")
    assert "16,281 in the overlap" in dpzv("check dpzv.toml")


def test_init_and_check_work_on_one_partys_file_alone(dpzv, federation, tmp_path):
    dpzv("init files/bank.csv --id id --out bank.toml")
    assert re.search(r"Party bank: 600 rows\n.*x3 +number", dpzv("check bank.toml"), re.S)
    dpzv("init files/labels.csv --id id --label y --client bank --out server.toml")
    assert load_config(tmp_path / "server.toml").client_names == ("bank",)
    assert "Party server: 600 rows" in dpzv("check server.toml")
    assert "no file has the column 'z'" in dpzv("init files/labels.csv --id id --label z", code=2)


def test_users_text_stays_text_in_terminals_and_csv(dpzv, federation, tmp_path):
    server, clients = make_frames()
    server["y"] = server["y"].map({"yes": "=1+1", "no": "[red]no"})
    clients["bank"]["\x1b[2Jwipe"] = 1
    for name, frame in {"labels": server, **clients}.items():
        frame.assign(id="@" + frame["id"]).to_csv(federation.with_name(f"{name}.csv"), index=False)
    shown = dpzv("check files/run.toml")
    shown += dpzv("simulate files/run.toml --out run --set network.transport=memory")
    files = "--data bank=files/bank.csv telecom=files/telecom.csv"
    shown += dpzv(f"predict run {files} --out scores.csv")
    assert "\x1b" not in shown
    assert "wipe" in shown
    with open(tmp_path / "scores.csv") as file:
        assert not any(cell[0] in "=@" for row in csv.reader(file) for cell in row)
    assert "would overwrite it" in dpzv(f"predict run {files} --out files/bank.csv", code=2)
    assert "not a run directory" in dpzv(f"predict files {files} --out scores.csv", code=2)


def bench_rows(dpzv, tmp_path, options):
    dpzv(f"bench {options} --config files/run.toml --out bench")
    written = {path.name for path in (tmp_path / "bench").iterdir()}
    assert written == {".bench.lock", "bench.json", "report.html"}
    return [
        t["rows"] for t in json.loads((tmp_path / "bench" / "bench.json").read_text())["tables"]
    ]


@pytest.mark.slow
def test_bench_communication_agrees_with_arithmetic_and_the_kernel(dpzv, federation, tmp_path):
    options = "communication --method dpzv --method vafl --target 0.999 --set train.directions=512"
    (ours, vafl), reached, (up, down), codecs = bench_rows(dpzv, tmp_path, options)
    # A row has two scales, two embeddings of 4 bits, and 256 shifts of 2.
    assert ours[2:4] == pytest.approx([52.5 * (2 + 1 + 64), 512 * 4], abs=90)
    assert [(row[0], row[2]) for row in codecs[1:3]] == [("dpzv", "int2"), ("vafl", "int4")]
    assert codecs[1][3] == pytest.approx(ours[4], abs=20)
    assert codecs[2][4] < vafl[5] / 2
    assert vafl[3] == pytest.approx(52.5 * 2 * 4, abs=40)
    assert {row[5] for row in reached} == {"not reached"}
    if sys.platform == "linux":
        assert 1 < up[3] < 1.05
        assert 1 < down[3] < 1.2


@pytest.mark.slow
def test_bench_memory_reports_each_party_over_an_idle_process(dpzv, federation, tmp_path):
    peaks, idle = bench_rows(dpzv, tmp_path, "memory --method dpzv")
    assert [row[1] for row in peaks] == ["bank", "telecom", "server"]
    assert all(0 < row[4] < row[3] for row in peaks)
    assert peaks[0][3] - peaks[0][4] == idle[0][1]
    assert "already holds a benchmark" in dpzv("bench memory --out bench", code=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--serve 127.0.0.1:0 --resume", "at most one of"),
        ("--serve 8000", "Write HOST:PORT"),
        ("--token-file token", "need --serve"),
    ],
)
def test_serve_refuses_options_that_do_not_fit(dpzv, federation, options, cause):
    line = f"server {federation} --listen 127.0.0.1:0 --insecure --out run {options}"
    assert cause in dpzv(line, code=2)
