"""Break the real mechanism in this process, and see whether the audit notices.

python simulations/audit_faults.py CONFIG [KEY=VALUE]...
"""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from dpzv.audits.vertical import audit_vertical
from dpzv.config import Config, load_config, parse_settings
from dpzv.privacy.mechanisms import keep_probability
from dpzv.privacy.randomness import SecretRandom

_normal = SecretRandom.normal
FAULTS = {
    "a tenth of the noise": mock.patch.object(
        SecretRandom, "normal", lambda self, count: _normal(self, count) / 10
    ),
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
SEALED_FAULTS = {
    "encrypted": {"a tenth of the noise": FAULTS["a tenth of the noise"]},
    "randomised": LABEL_FAULTS,
}


def faults_for(config: Config) -> Mapping[str, AbstractContextManager[object]]:
    return FAULTS if config.protocol == "open" else SEALED_FAULTS[config.sealed.labels]


def main(config: str, *pairs: str) -> None:
    settings = parse_settings(pairs) | {"audit.parts": "bound"}
    for name, fault in faults_for(load_config(Path(config), settings)).items():
        with fault, tempfile.TemporaryDirectory() as out:
            audit = audit_vertical(Path(config), settings, Path(out))
        print(f"With {name}:", *audit.summary[:-1], sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
