"""Loading pretrained models, and knowing them again."""

from unittest import mock

import pytest
import tiny
import torch
import transformers
from torch import nn

from dpzv.errors import InputError
from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.backbones.base import ImageTransform
from dpzv.models.custom import seeded
from dpzv.models.fingerprint import Fingerprint
from dpzv.models.pretrained import load_model


def test_a_model_without_safetensors_is_not_sent_for_conversion(monkeypatch):
    """The Hub is a mock that has no safetensors file."""
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    convert = mock.Mock(return_value=(None, "main", False))
    library = transformers.modeling_utils
    monkeypatch.setattr(library, "auto_conversion", convert)
    monkeypatch.setattr(library, "cached_file", lambda *args, **kwargs: None)
    monkeypatch.setattr(library, "is_offline_mode", lambda: False)

    def find_weights(name, **options):
        return library._get_resolved_checkpoint_files(
            name, None, None, options["use_safetensors"], None, False
        )

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", find_weights)
    with pytest.raises(OSError, match="safetensors"):
        find_weights("some/model", use_safetensors=True)
    assert convert.call_count == 1  # left to itself, the library does ask

    with pytest.raises(InputError, match="does not appear to have a file"):
        load_model("AutoModel", "some/model", "model.name")
    assert convert.call_count == 1


def cnn():
    with seeded(0):
        return load_backbone(Settings("cnn", tune="full"), (1, 4, 8), torch.device("cpu"), "it")


def test_a_fingerprint_outlives_new_class_names_and_another_way_of_printing(monkeypatch):
    before = cnn().fingerprint
    monkeypatch.setattr(ImageTransform, "__repr__", lambda self: "Renamed()")
    assert cnn().fingerprint == before
    monkeypatch.setattr(nn.Conv2d, "extra_repr", lambda self: "printed anew")
    assert cnn().fingerprint.matches(before.value)


@pytest.mark.parametrize("change", ["weight", "activation", "heads"])
def test_a_fingerprint_tells_models_apart_that_compute_something_else(change):
    model = tiny.model()
    before = Fingerprint.of(model)
    if change == "weight":
        next(model.parameters()).data[0, 0] += 1e-6
    else:
        key, value = (
            ("hidden_act", "relu") if change == "activation" else ("num_attention_heads", 4)
        )
        setattr(model.config, key, value)
    assert not Fingerprint.of(model).matches(before.value)
