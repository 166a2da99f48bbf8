"""Flower loads the apps from here. Their code is each party's own installation of dpzv."""

from dpzv.flower import client_app, server_app

__all__ = ["client_app", "server_app"]
