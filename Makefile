PYTHON ?= python3
BIN := .venv/bin

export FLWR_TELEMETRY_ENABLED := 0
export HF_HUB_DISABLE_TELEMETRY := 1
export RAY_USAGE_STATS_ENABLED := 0
# Python compiles the few modules that are imported, which is minutes faster than pip compiling all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --no-compile -e

.PHONY: demo test quick gpu lint stubs

demo: .venv/.base
	$(BIN)/dpzv simulate

test: .venv/.extras
	$(BIN)/pytest -q -n 2 --dist worksteal

quick: .venv/.extras
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# It installs nothing, since GPU machines often have no network: without .venv it uses $(PYTHON).
# At most 3 minutes of tests and 4½ of measurements, which run even if a test fails.
gpu: export HF_HUB_OFFLINE := 1
gpu: GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu needs a CUDA device, and PyTorch sees none. Nothing was run.")'
	timeout 180 $(GPU_PYTHON) -m pytest -q -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests); tests=$$?; \
	$(GPU_PYTHON) -m dpzv bench gpu --out runs/gpu-$$(date +%Y%m%d-%H%M%S) && exit $$tests

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stubs: .venv/.extras
	$(BIN)/python -m grpc_tools.protoc -Idpzv/transport=proto --python_out=. --pyi_out=. dpzv/transport/wire.proto

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dpzv needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	touch $@

# openmined.psi has no wheel for some platforms, and no marker can tell an old glibc. Its tests
# are skipped there. Flower pins FastAPI far below its latest release, so `serve` comes second:
# asked for both at once, pip would try every release between.
EXTRAS := flower,ray,tensorboard,text,dev
.venv/.extras: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[psi,$(EXTRAS)]' || $(INSTALL) '.[$(EXTRAS)]'
	$(INSTALL) '.[serve]'
	touch .venv/.base $@
