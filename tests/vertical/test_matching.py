"""Matching IDs between parties, and `--check`."""

import random

import pandas as pd
import pytest
from threads import DEADLINE, Relay, background, finish

from dpzv import storage
from dpzv.data.dataset import key_id
from dpzv.vertical.checking import check_as_client, check_as_server
from dpzv.vertical.matching import Matching, send_keys

CLIENTS = "bank", "shop", "telecom"


@pytest.fixture(params=["psi", "plain"])
def matching(request, parties):
    if request.param == "psi":
        pytest.importorskip("private_set_intersection", reason='needs the "psi" extra')
    parties.settings["data.matching"] = request.param
    return request.param


def rename_rows(parties, renamed):
    """Give each party's first rows, after a shuffle, IDs that no other has. Returns all IDs."""
    folder, ids = parties.path.parent, {}
    pd.read_csv(folder / "bank.csv").to_csv(folder / "shop.csv", index=False)
    parties.settings["clients.shop.data"] = str(folder / "shop.csv")
    for seed, (party, count) in enumerate(renamed.items()):
        path = folder / ("labels.csv" if party == "server" else f"{party}.csv")
        table = pd.read_csv(path).sample(frac=1, random_state=seed, ignore_index=True)
        table.loc[: count - 1, "id"] = [f"only-{party}-{n}" for n in range(count)]
        table.to_csv(path, index=False)
        ids[party] = set(table["id"])
    return ids


@pytest.mark.slow
def test_three_clients_match_exactly_and_only_plain_matching_shows_ids(parties, matching):
    ids = rename_rows(parties, dict.fromkeys(("server", *CLIENTS), 40))
    common = set.intersection(*ids.values())
    with Relay(parties.endpoint.address) as relay:
        clients = [parties.join(name, endpoint=relay.endpoint) for name in CLIENTS]
        result = finish(parties.serve(), *clients)
    for party in ids:
        keys = storage.read_checked_json(parties.files(party) / "rows.json")["keys"]
        assert sorted(map(key_id, keys)) == sorted(common)
        assert result["parties"][party]["rows_lost"] == 600 - len(common)
    sent = {id_ for id_ in set.union(*ids.values()) if id_.encode() in relay.up}
    received = {id_ for id_ in set.union(*ids.values()) if id_.encode() in relay.down}
    assert received == common
    assert sent == (set() if matching == "psi" else set.union(*(ids[name] for name in CLIENTS)))


def test_the_order_of_a_clients_file_is_not_sent(matching):
    keys = [f"m{number:03}" for number in range(50)]
    client = send_keys(random.Random(0).sample(keys, 50), matching == "psi")
    message = next(client)
    if matching == "plain":
        sent = message.keys()
    else:
        import private_set_intersection.python as psi

        setup = client.send(Matching(keys, True).blinded).octets("setup")
        sent = list(psi.ServerSetup.FromString(setup).raw.encrypted_elements)
    assert len(sent) == 50
    assert sent == sorted(sent)


def test_check_matches_ids_and_spends_and_writes_nothing(parties, matching, capsys):
    ids = rename_rows(parties, dict.fromkeys(("server", *CLIENTS), 40))
    parties.settings |= {
        "privacy.ledger": str(parties.folder / "budget.jsonl"),
        "privacy.lifetime_epsilon": 8.0,
        "privacy.lifetime_delta": 1e-5,
    }
    before = set(parties.folder.rglob("*"))
    finish(*(parties.command(party, "--check", "--out", parties.out(party)) for party in ids))
    printed = capsys.readouterr()
    assert f"{len(set.intersection(*ids.values()))} in the overlap" in printed.out
    assert printed.out.count("no budget was spent") == len(ids)
    assert "only-" not in printed.out + printed.err
    assert set(parties.folder.rglob("*")) == before


@pytest.mark.slow
def test_a_failed_match_shows_no_party_anothers_ids(parties, matching, logs):
    rename_rows(parties, {"server": 5, "bank": 590, "shop": 5, "telecom": 5})
    config = parties.config()
    server = background(check_as_server, config, parties.endpoint)
    clients = [background(check_as_client, config, name, parties.endpoint) for name in CLIENTS]
    told = str(server.exception(DEADLINE))
    assert "match those of client 'bank'. Unmatched at the server: " in told
    assert "only-bank" not in told + logs.text
    for client in clients:
        told = str(client.exception(DEADLINE))
        assert "IDs in common" in told
        assert "only-" not in told
        assert "c00" not in told
