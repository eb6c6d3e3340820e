# Every target does its own set-up: a virtualenv in .venv, and the programs that it needs.

PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.venv/postgres/bin:/opt/mainline-postgres/bin:/usr/sbin

.PHONY: demo test up lint docs chaos bench postgres

demo: .venv/.app postgres
	@$(BIN)/mainline-demo

test: .venv/.dev postgres
	@scripts/install-programs pgbouncer prometheus promtool redis-server gcc \
		$(if $(shell command -v chromium-headless-shell),,chromium)
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

# Without DATABASE_URL, on the private PostgreSQL; without APP_STORE_URL, against the stand-in.
up: export STAND_IN_PORT ?= 8700
up: export APP_STORE_URL ?= http://127.0.0.1:$(STAND_IN_PORT)
up: .venv/.up postgres
	$(if $(DATABASE_URL),,$(BIN)/mainline-jobs local --) scripts/up

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build
	@echo "To read it at http://127.0.0.1:8000, run: $(BIN)/mkdocs serve"

chaos: .venv/.dev postgres
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.dev postgres
	@scripts/install-programs redis-server
	$(BIN)/python -m benchmarks $(ARGS)

postgres: .venv/.app
	@$(BIN)/python -c 'from mainline_jobs.local import programs as p; p.find_programs(p.Account.for_server())' \
		2>/dev/null || scripts/install-programs postgresql

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-programs python3-venv
	$(PYTHON) -m venv .venv

INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.venv/.app: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.up: .venv/.app
	$(INSTALL) honcho
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch .venv/.app $@
