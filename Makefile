PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint proto

demo: .venv/installed
	$(BIN)/python -m averager_client.demo

test: lint
	$(BIN)/pytest

lint: .venv/installed-dev .venv-proto/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	scripts/generate-proto --check

proto: .venv-proto/installed
	scripts/generate-proto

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
