"""Break the real mechanism in this process, and see whether the audit notices.

python simulations/audit_faults.py CONFIG [KEY=VALUE]...
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

from dpzv.audits.vertical import audit_vertical
from dpzv.config import parse_settings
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


def main(config: str, *pairs: str) -> None:
    settings = parse_settings(pairs) | {"audit.parts": "bound"}
    for name, fault in FAULTS.items():
        with fault, tempfile.TemporaryDirectory() as out:
            audit = audit_vertical(Path(config), settings, Path(out))
        print(f"With {name}:", *audit.summary[:-1], sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
