"""The config: its keys, and reading it from TOML. See docs/config.md."""

from dpzv.config.loading import build_config, load_config, parse_settings
from dpzv.config.schema import SERVER, Client, Config, Party

__all__ = ["SERVER", "Client", "Config", "Party", "build_config", "load_config", "parse_settings"]
