"""Break the real mechanism in this process, and see whether the audit notices.

python simulations/audit_faults.py CONFIG [KEY=VALUE]...
"""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import dpzv
from dpzv.config import Config, load_config, parse_settings
from dpzv.config.loading import is_finetune, read_toml
from dpzv.privacy.mechanisms import keep_probability
from dpzv.privacy.randomness import SecretRandom

_normal = SecretRandom.normal
NOISE_FAULTS = {
    "a tenth of the noise": mock.patch.object(
        SecretRandom, "normal", lambda self, count: _normal(self, count) / 10
    ),
}
FAULTS = NOISE_FAULTS | {
    "no clipping": mock.patch(
        "dpzv.privacy.clipping._scales", lambda norms, clip: norms.isfinite().double()
    ),
}
LABEL_FAULTS = {
    "a third of the false labels": mock.patch(
        "dpzv.privacy.mechanisms.keep_probability",
        lambda epsilon, classes: 1 - (1 - keep_probability(epsilon, classes)) / 3,
    ),
}
SEALED_FAULTS = {"encrypted": NOISE_FAULTS, "randomised": LABEL_FAULTS}


def faults_for(config: Config) -> Mapping[str, AbstractContextManager[object]]:
    return FAULTS if config.protocol == "open" else SEALED_FAULTS[config.sealed.labels]


def main(config: str, *pairs: str) -> None:
    path, settings = Path(config), parse_settings(pairs)
    if is_finetune(read_toml(path), settings):
        part, faults = "steps", NOISE_FAULTS
    else:
        part, faults = "bound", faults_for(load_config(path, settings))
    for name, fault in faults.items():
        with fault, tempfile.TemporaryDirectory() as out:
            audit = dpzv.audit(path, out, settings=settings | {"audit.parts": part})
        print(f"With {name}:", *audit["summary"][:-1], sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
