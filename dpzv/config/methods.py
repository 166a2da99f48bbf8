"""The training methods by name, so that reading a config imports none of them."""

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
