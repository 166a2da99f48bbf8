"""Every way to launch a sealed run, and all that a deployed server is sent."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import tiny
from federations import make_frames, write_federation
from harness import CHANNELS, ENCRYPTED, RANDOMISED
from threads import Threads, background, finish

import dpzv
from dpzv.cli import app
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.transport.certificates import issue
from dpzv.vertical.handshake import Handshake
from simulations.federation import LOOPBACK

CLIENTS = "bank", "telecom"
MEMORY = {"network.transport": "memory"}
quick = pytest.mark.usefixtures("quick_refit")


def command(*words):
    app(list(map(str, words)), standalone_mode=False)


def options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def held_out_rows(out, result, frames):
    """Each party's test rows, in another order than the run's."""
    keys = json.loads((out / "server/rows.json").read_text())["keys"][-result["rows"]["test"] :]
    return {name: frame[frame.id.isin([key[1:] for key in keys])] for name, frame in frames.items()}


def log_loss(scores, labels):
    rows = scores.merge(labels[["id", "y"]], on="id")
    return -np.mean([math.log(row[f"probability_{row['y']}"]) for _, row in rows.iterrows()])


@pytest.mark.slow
@pytest.mark.psi
@pytest.mark.parametrize("settings", CHANNELS)
def test_deployed_clients_send_their_stated_bits_and_nothing_else_about_a_row(
    tmp_path, monkeypatch, capsys, settings
):
    config, out = write_federation(tmp_path / "files", rows=200), tmp_path / "run"
    wide = pd.read_csv(config.with_name("bank.csv"))
    wide.assign(more=wide.x0 * wide.x3).to_csv(config.with_name("bank.csv"), index=False)
    issue(tmp_path / "certs", [LOOPBACK], CLIENTS)
    address, handle, sent = Threads(config, tmp_path).endpoint.address, Handshake.handle, {}

    def recording(server, client, message):
        if (answer := handle(server, client, message)) is not None:
            sent.setdefault(client, []).append(message)
        return answer

    def launch(more):
        """What each client sent once its IDs were matched."""
        sent.clear()
        roles = {SERVER: ["server", "--listen"]}
        roles |= {name: ["client", "--name", name, "--server"] for name in CLIENTS}
        started = []
        for party, role in roles.items():
            words = [*role, address, config, "--certs", tmp_path / "certs" / party, "--out", out]
            started.append(background(command, *words, *options(settings), *more(party)))
        finish(*started)
        for messages in sent.values():
            assert [message.kind for message in messages[:4]] == ["hello", "blind", "ids", "rows"]
        assert sent["bank"][0].fields == sent["telecom"][0].fields
        return {name: messages[4:] for name, messages in sent.items()}

    def shapes(messages):
        return [(m.kind, {n: tuple(t.shape) for n, t in m.tensors.items()}) for m in messages]

    monkeypatch.setattr(Handshake, "handle", recording)
    checked = launch(lambda party: ["--check"])
    assert shapes(checked["bank"]) == [("offer", {}), ("bye", {})]
    assert checked["bank"][0].fields == checked["telecom"][0].fields  # whatever their columns
    assert not out.exists()
    shown = " ".join(capsys.readouterr().out.split())

    trained = launch(lambda party: [])
    result = json.loads((out / "result.json").read_text())
    bits, rounds = result["parties"]["bank"]["disclosed_bits_per_row"], result["sealed"]["rounds"]
    assert bits <= 10
    assert shown.count(f"{bits} bits a row") >= 3
    assert result["test_refit"]["auc"] > 0.9
    scores = "scores", {"scores": (200 * bits // rounds // 8,)}
    for name, messages in trained.items():
        about_rows = [pair for pair in shapes(messages) if pair[1] and pair[0] != "sums"]
        assert about_rows == [scores] * rounds
        requests = [m.tensors.keys() for m in messages if m.kind == "sums"]
        assert requests == [{"request"}] * rounds * (settings is ENCRYPTED)
        offer, *others, final, bye = messages
        assert (offer.fields, bye.fields) == (checked[name][0].fields, {})
        assert {key for message in others for key in message.fields} <= {"sums", "key"}
        assert {key for key, value in final.fields.items() if value} == {"pid", "device"}

    labels, clients = make_frames(200)
    tables = {SERVER: labels[["id"]], "bank": pd.read_csv(config.with_name("bank.csv"))}
    for party, table in held_out_rows(out, result, clients | tables).items():
        table.to_csv(tmp_path / f"{party}.csv", index=False)
    for messages in launch(lambda party: ["--predict", tmp_path / f"{party}.csv"]).values():
        assert shapes(messages) == [("predict", {"scores": (40 * bits // 8,)}), ("bye", {})]
        assert not any(message.fields for message in messages)
    found = log_loss(pd.read_csv(out / "server/scores.csv"), labels)
    assert found == pytest.approx(result["test_refit"]["log_loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.seal
def test_the_commands_check_train_predict_report_and_resume(tmp_path, capsys):
    """With three classes, and a server that has a column."""
    config, out = write_federation(tmp_path / "files", rows=300), tmp_path / "run"
    server, clients = make_frames(300)
    server["own"] = clients["bank"].x2
    server["y"] = server.y.where(server.own < 0.5, "maybe")
    server.to_csv(config.with_name("labels.csv"), index=False)
    clients["bank"].drop(columns="x2").to_csv(config.with_name("bank.csv"), index=False)
    chosen = options(ENCRYPTED | MEMORY | {"sealed.max_bits_per_row": 20})

    command("check", config, *chosen)
    checked = " ".join(capsys.readouterr().out.split())
    command("simulate", config, "--out", out, *chosen)
    result = json.loads((out / "result.json").read_text())
    assert (result["protocol"], result["sealed"]["scores"]) == ("sealed", 2)
    assert result["test_refit"]["accuracy"] > result["comparison"]["server_alone"]["accuracy"] + 0.1
    command("report", out)
    shown, page = " ".join(capsys.readouterr().out.split()), (out / "report.html").read_text()
    for sentence in result["privacy"]["learns"].values():
        assert all(sentence[1:] in text for text in (checked, shown, page))

    for party, table in held_out_rows(out, result, {SERVER: server, **clients}).items():
        table[::-1].to_csv(tmp_path / f"{party}.csv", index=False)
    data = [f"--data={party}={tmp_path / party}.csv" for party in (SERVER, *CLIENTS)]
    for head, part in ("refit", "test_refit"), ("private", "test"):
        command("predict", out, *data, "--head", head, "--out", tmp_path / "scores.csv")
        found = log_loss(pd.read_csv(tmp_path / "scores.csv"), server)
        assert found == pytest.approx(result[part]["log_loss"], abs=1e-4)

    ledger = (out / "server/ledger.jsonl").read_bytes()
    for name in "result.json", "server/done.json", "server/head.safetensors":
        (out / name).unlink()
    command("simulate", "--out", out, "--resume")
    assert json.loads((out / "result.json").read_text())["test"] == result["test"]
    assert (out / "server/ledger.jsonl").read_bytes() == ledger


@pytest.mark.slow
@pytest.mark.seal
def test_one_client_trains_in_a_process_of_its_own(tmp_path):
    config = write_federation(tmp_path / "files", rows=200)
    config.write_text(config.read_text().partition("clients.telecom")[0])
    result = dpzv.simulate(config, tmp_path / "run", settings=ENCRYPTED)
    assert len({party["pid"] for party in result["parties"].values()}) == 2
    assert result["test"]["auc"] > 0.7


@pytest.mark.slow
@quick
@pytest.mark.parametrize("settings", CHANNELS)
def test_a_regression_without_privacy_says_so_and_predicts_its_test_scores(tmp_path, settings):
    server, clients = make_frames(400)
    server["y"] = (100 + 10 * (clients["bank"].x1 - clients["telecom"].x1)).clip(50, 150)
    settings = settings | {"server.label_range": [50, 150]}
    result = dpzv.train(
        server, clients, label="y", out=tmp_path, epsilon=math.inf, settings=settings
    )
    assert (result["privacy"]["epsilon"], result["privacy"]["protects"]) == (None, "nothing")
    assert result["test"]["r2"] > 0.6
    scores = dpzv.predict(tmp_path, held_out_rows(tmp_path, result, clients), head="private")
    rows = scores.merge(server, on="id")
    error = math.sqrt(np.mean((rows.prediction - rows.y) ** 2))
    assert error == pytest.approx(result["test"]["rmse"], rel=1e-4)


@quick
@pytest.mark.parametrize("settings", CHANNELS)
def test_a_run_beyond_the_lifetime_budget_is_refused(tmp_path, settings):
    settings = settings | {"privacy.ledger": str(tmp_path / "budget.jsonl")}
    settings |= {"privacy.lifetime_epsilon": 1.2, "privacy.lifetime_delta": 1e-4}
    frames = make_frames(200)
    result = dpzv.train(*frames, label="y", out=tmp_path / "first", settings=settings)
    assert result["privacy"]["epsilon"] == pytest.approx(1, abs=0.01)
    with pytest.raises(InputError, match="lifetime"):
        dpzv.train(*frames, label="y", out=tmp_path / "second", settings=settings)
    assert not list(tmp_path.glob("second/server/ledger*"))


@quick
@pytest.mark.slow
def test_digits_are_learned_from_36_bits_a_client(tmp_path):
    config = tmp_path / "digits.toml"
    config.write_text('data = { dataset = "digits", clients = 2, rows = 800 }')
    settings = RANDOMISED | MEMORY | {"privacy.epsilon": 8.0}
    result = dpzv.simulate(config, tmp_path / "run", settings=settings)
    assert result["parties"]["client1"]["disclosed_bits_per_row"] == 36
    assert result["test"]["accuracy"] > 0.7


@quick
@pytest.mark.slow
def test_a_frozen_backbones_features_are_learned_from_and_predict(tmp_path):
    server, _ = make_frames(300)
    random, words = np.random.default_rng(1), {"yes": tiny.GOOD, "no": tiny.BAD}
    notes = {
        "bank": server[["id"]].assign(note=[" ".join(random.choice(words[y], 4)) for y in server.y])
    }
    model = str(tiny.save(tmp_path / "model", "distilbert"))
    settings = RANDOMISED | {"clients.bank.text": "note", "model.pretrained": model}
    out = tmp_path / "run"
    result = dpzv.train(server, notes, label="y", out=out, epsilon=8.0, settings=settings)
    assert result["test"]["accuracy"] > 0.85
    scores = dpzv.predict(out, held_out_rows(out, result, notes), head="private")
    assert log_loss(scores, server) == pytest.approx(result["test"]["log_loss"], abs=1e-3)
