"""The training methods by name, so that reading a config imports none of them."""

from pathlib import PurePath

# Each is a class in `vertical/open/methods`, as "module:Class".
OPEN_METHODS = {
    "dpzv": "dpzv:Dpzv",
    "frozen": "frozen:Frozen",
    "split": "split:Split",
    "vafl": "vafl:Vafl",
    "zoo-vfl": "zoo_vfl:ZooVfl",
    "czofo": "czofo:Czofo",
    "label-rr": "label_rr:LabelRr",
}
SEALED = "sealed"
METHODS = (*OPEN_METHODS, SEALED)


def is_external(method: str | None) -> bool:
    """Whether it is a user's own, as "module:Class"."""
    return ":" in (method or "")


def public_name(method: str) -> str:
    """What peers and results call it. A file's folder is its party's own business."""
    module, colon, attribute = method.rpartition(":")
    return (PurePath(module).stem if module.endswith(".py") else module) + colon + attribute
