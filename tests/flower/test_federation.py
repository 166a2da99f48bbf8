"""A real SuperLink and two SuperNodes on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from federations import REPOSITORY

PROGRAMS = Path(sys.executable).parent
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class Programs:
    """Flower's programs, each with a home and a log of its own."""

    def __init__(self, folder):
        self.folder, self.started = folder, {}

    def start(self, name, program, *arguments):
        home = self.folder / name
        home.mkdir(parents=True, exist_ok=True)
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("FLWR_") and not key.lower().endswith("_proxy")
        }
        path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"  # Flower starts its children by name
        with (self.folder / f"{name}.log").open("w") as log:
            self.started[name] = subprocess.Popen(
                [PROGRAMS / program, *map(str, arguments)],
                env=inherited | OFFLINE | {"FLWR_HOME": str(home), "PATH": path},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self.started[name]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            failed = any(process.poll() for process in self.started.values())
            if failed or time.monotonic() > deadline:
                pytest.fail("\n".join(f"{n}:\n{self.log(n)[-3000:]}" for n in self.started))
            time.sleep(0.2)

    def end(self):
        """Flower detaches some children, so a signal to the process group would miss them."""
        family = [psutil.Process(p.pid) for p in self.started.values() if p.poll() is None]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # so that it starts no child once they are listed
                family += process.children()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.started.values():
            process.wait(30)
        psutil.wait_procs(family, timeout=5)


@pytest.fixture
def programs(tmp_path):
    programs = Programs(tmp_path / "flower")
    yield programs
    programs.end()


def pairs(keys):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())


def bound_to(address):
    host, port = address.split(":")
    return "--host", host, "--port", port


@pytest.mark.slow
def test_flwr_run_trains_a_model(programs, run_config, node_configs, free_address):
    link = free_address()
    programs.start("link", "flower-superlink", "--insecure", *bound_to(link))
    for name, node_config in node_configs.items():
        arguments = "--insecure", "--superlink", link, "--node-config", pairs(node_config)
        programs.start(name, "flower-supernode", *arguments, *bound_to(free_address()))

    (programs.folder / "user").mkdir()
    (programs.folder / "user" / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{link}"\ninsecure = true\n'
    )
    programs.wait_until(lambda: "Uvicorn running" in programs.log("link"), 60)
    app = REPOSITORY / "configs" / "flower"
    run = programs.start("user", "flwr", "run", app, "test", "--stream", "-c", pairs(run_config))
    programs.wait_until(lambda: run.poll() == 0, 220)

    log = programs.log("user")
    assert "The result is in" in log, log
    assert "with mutual TLS" in log
    assert "AUC" in log
    result = json.loads((Path(run_config["out"]) / "result.json").read_text())
    assert result["test_refit"]["auc"] > 0.85
    assert result["privacy"]["epsilon"] <= 8
    assert len({party["pid"] for party in result["parties"].values()}) == 3
    for name, node_config in node_configs.items():
        assert result["parties"][name]["steps"] > 0
        assert (Path(node_config["dpzv.out"]) / name / "encoder.safetensors").is_file()
        assert "AUC" not in programs.log(name)
