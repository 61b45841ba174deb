PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --constraint constraints.txt

.PHONY: demo test simulate fuzz lint proto bench bench-scale bench-robustness bench-quality bench-training
.PHONY: bench-keeper bench-home chaos conformance test-examples compose-test check-install check-manifests

demo: .venv/installed
	$(BIN)/python -m averager_client.demo

# The tests of faults have peers judge each other's silence, so they get the machine to themselves.
test: lint
	$(BIN)/pytest --numprocesses 2 --ignore tests/faults
	$(BIN)/pytest --numprocesses 2 --device second tests/hardware \
		$(addprefix tests/client/optim/,test_checkpoints.py test_offload.py test_parameters.py test_precision.py)
	$(BIN)/pytest tests/faults

# A failure prints its seed, and how to replay it. For other seeds: make simulate SEEDS=1000 FIRST=100000
SEEDS ?= 100000
FIRST ?= 0
simulate: .venv/installed
	$(BIN)/python -m tests.simulation --seeds $(SEEDS) --first $(FIRST)
	$(BIN)/python -m tests.simulation.sweeps

# For less than everything: make conformance ARGS="-k SOAP". Unless offline, GaLore's imports download a kernel.
conformance: .venv-conformance/installed
	HF_HUB_OFFLINE=1 .venv-conformance/bin/pytest --numprocesses auto tests/conformance/everything.py $(ARGS)

# For longer: make fuzz ARGS="--seconds 600 --only invite"
fuzz: .venv/installed-dev
	$(BIN)/python $(PIP) atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/installed-dev .venv-proto/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	scripts/generate-proto --check

proto: .venv-proto/installed
	scripts/generate-proto

# Needs root. For less than everything: make bench ARGS="--systems averager --rows large tiny"
bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.rounds $(ARGS)

# Needs root. For less than everything: make bench-training ARGS="--systems powersgd ddp-powersgd --memory"
bench-training: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.training $(ARGS)

# Needs root, 18 GB of memory and 30 GB of disk. For less than everything: make bench-keeper ARGS="--rows dense"
bench-keeper: .venv/installed-dev
	$(BIN)/python -m benchmarks.keeper $(ARGS)

# Needs root and 16 GB of memory. For less: make bench-home STUDIES=busy ARGS="topk powersgd-overlap"
STUDIES ?= encoding busy losses curves
bench-home: .venv-bench/installed
	for study in $(STUDIES); do .venv-bench/bin/python -m benchmarks.home $$study $(ARGS) || exit; done

# Downloads distilgpt2.
test-examples: .venv-examples/installed
	.venv-examples/bin/pytest --confcutdir tests/examples tests/examples

# The second needs root.
bench-scale: .venv/installed-dev
	$(BIN)/python -m benchmarks.keys
	$(BIN)/python -m benchmarks.crowd
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m tests.simulation.scale

bench-robustness: .venv/installed-dev
	$(BIN)/python -m benchmarks.robustness $(ARGS)

bench-quality: .venv/installed-dev
	$(BIN)/python $(PIP) matplotlib
	$(BIN)/python -m benchmarks.quality $(ARGS)

# Needs root, and half an hour. For less: make chaos ARGS="--storms kept --minutes 2"
chaos: .venv/installed-dev
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# Needs Docker with Compose v2.
compose-test:
	$(PYTHON) -m tests.deploy.scenario

check-install:
	PYTHON=$(PYTHON) scripts/check-install

# Needs systemd-analyze.
check-manifests: .venv/installed-dev
	$(BIN)/python $(PIP) kubernetes-validate
	$(BIN)/pytest tests/deploy/manifests.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python $(PIP) --editable '.[dev]'
	touch $@

.venv-proto/installed: proto/requirements.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python $(PIP) --requirement $<
	touch $@

# Apart from .venv, so that what hivemind requires has no say in what we develop against.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(PIP) --editable '.[benchmarks]'
	touch $@

# Apart from .venv, which shows that everything else works without the frameworks.
.venv-examples/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-examples
	.venv-examples/bin/python $(PIP) --editable '.[examples]' pytest pytest-asyncio pytest-timeout
	touch $@

# Apart from .venv, so that nothing else comes to depend on these optimizers.
.venv-conformance/installed: pyproject.toml constraints.txt tests/conformance/requirements.txt
	$(PYTHON) -m venv .venv-conformance
	.venv-conformance/bin/python $(PIP) --editable . --requirement tests/conformance/requirements.txt
	touch $@
