"""The rules that tie the keys of a large encoder together."""

from collections.abc import Mapping
from typing import Any

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
BACKBONES = ("cnn", *RESNETS, "vision", "text")
KEYS = (
    "pretrained",
    "blocks",
    "tune",
    "top_k",
    "lora_rank",
    "precision",
    "max_tokens",
    "image_size",
    "cache",
)
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def resolve(own: Mapping[str, Any], model: Mapping[str, Any], holds_text: bool) -> dict[str, Any]:
    """A client's encoder and its keys, from its own section and from `[model]`."""
    usual = "text" if holds_text and model["encoder"] == "linear" else model["encoder"]
    encoder = own["encoder"] or usual
    keys = {key: own[key] for key in KEYS}
    if encoder not in BACKBONES:
        return keys | {"encoder": encoder}
    keys = {key: model[key] if value is None else value for key, value in keys.items()}
    if encoder != usual:  # the weights in `[model]` are another architecture's
        keys["pretrained"] = own["pretrained"]
    if encoder == "text":
        keys["pretrained"] = keys["pretrained"] or TEXT_MODEL
    keys["tune"] = keys["tune"] or ("head" if keys["pretrained"] else "full")
    return keys | {"encoder": encoder}


def check(section: str, client: Mapping[str, Any], holds: str) -> None:
    """`client` is resolved, and `holds` is "images", "text" or "table"."""
    encoder = client["encoder"]
    if holds == "text" and encoder != "text":
        raise ValueError(f'{section} holds text, so its encoder must be "text", not {encoder!r}')
    if encoder not in BACKBONES:
        for key in (key for key in KEYS if client[key] is not None):
            raise ValueError(f"{section}.{key} {needs_backbone()}")
    elif encoder == "text" and holds != "text":
        remedy = f"Set {section}.text or its encoder" if holds == "table" else "It holds images"
        raise ValueError(f'{section} has the encoder "text", but no text. {remedy}')
    elif encoder != "text" and holds != "images":
        raise ValueError(f"{section}: the encoder {encoder!r} needs a data.dataset of images")
    elif encoder == "vision" and not client["pretrained"]:
        raise ValueError(f'{section}: the encoder "vision" needs `pretrained`, a name or folder')
    elif encoder == "cnn" and client["pretrained"]:
        raise ValueError(f'{section}: the encoder "cnn" has no pretrained weights')


def needs_backbone() -> str:
    return f"needs one of the encoders {', '.join(BACKBONES)}"
