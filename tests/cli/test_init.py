import numpy as np
import pandas as pd
import pytest

from dpzv.config import load_config

ROWS = np.arange(60)


@pytest.fixture
def save(tmp_path):
    def write(name, encoding="utf-8", sep=",", **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False, encoding=encoding, sep=sep)

    write("bank.csv", customer=ROWS, y=ROWS % 2)
    return write


def test_each_party_has_its_own_id_column_and_dialect(dpzv, save, tmp_path):
    save("tel.csv", "gbk", ";", 编号=ROWS, fee=[f"{n + 1},500" for n in ROWS])
    dialect = "--dialect tel.encoding=gbk --dialect tel.decimal=,"
    dpzv(f"init bank.csv tel.csv --label y --id customer --id tel=编号 {dialect}")
    config = load_config(tmp_path / "dpzv.toml")
    tel = config.client("tel")
    assert (tel.id, tel.encoding, tel.decimal) == ("编号", "gbk", ",")
    assert (config.server.id, config.server.encoding) == ("customer", None)
    assert "60 in the overlap" in dpzv("check dpzv.toml")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--id customer", "--id tel=COLUMN"),
        ("--id customer --id uid", "--id bank=COLUMN"),
        ("--id bank=customer", "give --id for tel.csv"),
        ("--id customer --dialect phone.decimal=,", "the files are called bank, tel"),
        ("--id customer --id phone=uid", "the files are called bank, tel"),
    ],
)
def test_a_wrong_option_gets_advice_that_init_can_follow(dpzv, save, tmp_path, options, advice):
    save("tel.csv", uid=ROWS, fee=ROWS)
    assert advice in dpzv(f"init bank.csv tel.csv --label y {options}", code=2)
    assert not (tmp_path / "dpzv.toml").exists()


@pytest.mark.slow
def test_an_id_of_two_columns_goes_from_init_to_the_scores(dpzv, save, tmp_path):
    customers, months = [f"c|{n // 2}" for n in ROWS], ROWS % 2
    save("bank.csv", customer=customers, month=months, y=ROWS % 3 == 0)
    save("tel.csv", m=months[::-1], uid=customers[::-1], fee=ROWS)
    ids = "--id customer --id month --id tel=uid --id tel=m"
    dpzv(f"init bank.csv tel.csv --label y {ids}")
    dpzv("simulate dpzv.toml --out run --set network.transport=memory --set head.steps=2")
    dpzv("predict run --data tel=tel.csv --out scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.customer.tolist() == customers[::-1]
    assert scores.month.tolist() == months[::-1].tolist()


def test_a_clients_copy_of_the_label_is_dropped(dpzv, save, tmp_path):
    save("tel.csv", customer=ROWS, fee=ROWS, Y=ROWS % 2)
    assert "has the label's name" in dpzv("init server=bank.csv tel.csv --label y --id customer")
    assert load_config(tmp_path / "dpzv.toml").client("tel").drop == ["Y"]


def test_cutting_a_table_keeps_its_codes(dpzv, tmp_path):
    zips = np.resize(["02116", "10001", "?"], 60)
    whole = pd.DataFrame({"y": ROWS % 2, "zip": zips, "region": pd.Categorical(ROWS % 4)})
    whole.to_parquet(tmp_path / "whole.parquet")
    dpzv("init whole.parquet --label y --cut 1")
    assert (tmp_path / "client1.csv").read_text().splitlines()[1:4] == [
        "1,02116,0",
        "2,10001,1",
        "3,,2",
    ]
    assert (
        load_config(tmp_path / "dpzv.toml").client("client1").columns["region"].type == "category"
    )


@pytest.mark.parametrize(
    ("labels", "other"), [("encrypted", "randomised"), ("randomised", "encrypted")]
)
def test_sealed_writes_its_assumption_and_the_other_choice(dpzv, save, tmp_path, labels, other):
    save("tel.csv", customer=ROWS, fee=ROWS * 1.5)
    shown = dpzv(f"init bank.csv tel.csv --label y --id customer --sealed {labels}")
    config, text = load_config(tmp_path / "dpzv.toml"), (tmp_path / "dpzv.toml").read_text()
    assert (config.method, config.sealed.labels) == ("sealed", labels)
    comments = " ".join(line[2:] for line in text.splitlines() if line.startswith("#"))
    assert all(words in comments for words in (f'"{other}"', "follow the protocol", "any client"))
    assert "--sealed" not in shown


def test_plain_init_stays_open_and_suggests_sealed(dpzv, save, tmp_path):
    save("tel.csv", customer=ROWS, fee=ROWS * 1.5)
    assert "--sealed encrypted" in dpzv("init bank.csv tel.csv --label y --id customer")
    assert load_config(tmp_path / "dpzv.toml").method is None
    shown = dpzv("init bank.csv tel.csv --label y --id customer --sealed yes --out b.toml", 2)
    assert "randomised" in shown
    assert not (tmp_path / "b.toml").exists()
