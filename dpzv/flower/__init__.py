"""A Flower app: Flower launches the parties, and the steps travel on dpzv's own stream.

See docs/deployment.md.
"""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "dpzv's Flower app needs Flower. Install it with: pip install 'dpzv[flower]'", name="flwr"
    )

from dpzv.flower.apps import client_app, server_app

__all__ = ["client_app", "server_app"]
