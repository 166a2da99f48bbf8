"""What the server rebuilds from the open protocol's uploads."""

import base64

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from federations import REPOSITORY, write_federation
from sklearn.datasets import load_digits

from dpzv.audits.reconstruction import assemble_picture
from dpzv.config import load_config
from dpzv.report.audit import audit_page

MNIST = REPOSITORY / "configs" / "mnist.toml"
DIGITS = {"data.dataset": "digits", "data.clients": 2, "train.epochs": 3, "train.batch_size": 200}


def test_shifts_of_two_bits_still_give_most_of_a_table_away(run_audit):
    settings = {"audit.known_rows": 20, "audit.directions": 8, "audit.widths": 2}
    (run,) = run_audit(settings | {"audit.parts": "features", "train.codec": "int2"}).features.runs
    assert min(client.r2 for client in run.clients.values()) > 0.9


def test_a_table_is_rebuilt_exactly_from_twenty_rows(run_audit, federation, tmp_path):
    path, hostile = federation.parent / "bank.csv", "<script>$x$"
    pd.read_csv(path).rename(columns={"x0": hostile}).to_csv(path, index=False)
    settings = {"audit.known_rows": 20, "audit.directions": 8, "audit.widths": 2}
    audit = run_audit(settings | {"audit.parts": "features"})
    (run,) = audit.features.runs
    assert run.as_configured
    assert min(client.r2 for client in run.clients.values()) > 0.999
    assert run.clients["bank"].columns[hostile] > 0.999
    assert "fitted" in audit.features.notes[0]
    page = audit_page(audit)
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.slow
def test_a_frozen_narrow_encoder_gives_away_its_width_and_no_more(run_audit):
    settings = {"method": "frozen", "model.init": "random", "audit.widths": [1, 4]}
    narrow, wide = run_audit(settings | {"audit.parts": "features"}).features.runs
    assert narrow.directions is None
    assert narrow.best_r2 < 0.5
    assert wide.best_r2 > 0.99


@pytest.mark.slow
def test_images_fade_with_fewer_directions_and_vanish_under_upload_noise(run_audit, tmp_path):
    settings = {"audit.directions": [1, 32], "audit.widths": 2, "audit.clients": "client2"}
    audit = run_audit(DIGITS | settings | {"audit.parts": "features", "train.codec": "fp16"}, MNIST)
    few, many, *noised = (run.best_r2 for run in audit.features.runs)
    assert few + 0.3 < many
    assert many > 0.9
    assert len(noised) == 2
    assert max(noised) < 0.1
    assert "True and rebuilt images" in audit_page(audit)


@pytest.mark.parametrize("cut", ["strips", "patches"])
def test_pieces_go_back_where_they_were_cut(cut):
    from dpzv.vertical.inputs import InMemoryInputs, open_client

    config = load_config(MNIST, {"data.dataset": "digits", "data.cut": cut})
    roots = {}
    for name in config.client_names:
        (content,) = open_client(config, name, InMemoryInputs()).contents(None, np.arange(3))
        roots[name] = (torch.tensor(list(content)).view(3, -1) / 255).sqrt()
    picture = assemble_picture(config, roots)
    shown = np.frombuffer(base64.b64decode(picture.pixels), np.uint8).reshape(picture.shape)
    assert (shown[..., 0] == load_digits().images[:3] * 255 // 16).all()


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_text_backbone_is_audited_beyond_the_bound_only_on_request(run_audit, tmp_path, tune):
    config = write_federation(tmp_path / "small", rows=40)
    path = config.parent / "bank.csv"
    pd.read_csv(path).assign(note=[*tiny.GOOD[:2], *tiny.BAD[:2]] * 10).to_csv(path, index=False)
    settings = {
        "clients.bank.text": "note",
        "model.pretrained": str(tiny.save(tmp_path / "model", "distilbert")),
        "model.tune": tune,
        "model.cache_dir": str(tmp_path / "cache"),
        "train.steps": 2,
        "audit.methods": "vafl",
        "audit.epsilons": 1,
        "audit.directions": 8,
        "audit.widths": 2,
    }
    usual = run_audit(settings, config)
    assert (list(usual.bounds), list(usual.skipped)) == (
        ["replies", "head"],
        ["labels", "features"],
    )
    asked = run_audit(settings | {"audit.parts": "labels,features"}, config)
    assert 0 <= asked.labels.runs[0].clients["bank"].features <= 1
    assert ("features" in asked.skipped) == (tune == "lora")
