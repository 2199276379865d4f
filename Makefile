PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MODEL := --package pinhold-suite --features shuttle --test model
VALGRIND := valgrind --quiet --error-exitcode=1 --fair-sched=yes

export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python

.PHONY: run test test-releases test-engines wheel lint soak valgrind bench docs develop gpu-bundle clean

run: develop
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install --quiet -c requirements-dev.txt torch; fi
	$(BIN)/python benches/compare.py

test: develop $(VENV)/.dev
	cargo test --locked
	cargo test --locked $(MODEL)
	$(BIN)/pytest
	$(BIN)/python scripts/releases.py test newest

test-releases: develop
	$(BIN)/python scripts/releases.py test

test-engines: develop
	$(BIN)/python scripts/releases.py engines

wheel: develop
	$(BIN)/python scripts/releases.py wheel

lint: develop $(VENV)/.dev
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked $(MODEL) -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/stubtest pinhold._native --allowlist tests/stubtest-allowlist.txt --ignore-unused-allowlist

soak:
	cargo run --locked --release --package pinhold-suite --bin soak

valgrind:
	cargo test --locked --tests --no-fail-fast --config 'target."cfg(all())".runner = "$(VALGRIND)"'

bench:
	cargo bench --locked

docs: $(VENV)/.dev
	$(BIN)/python benches/publish.py

develop: $(VENV)/.base
	$(BIN)/maturin develop --locked --release --quiet

gpu-bundle: $(VENV)/.base
	scripts/make-gpu-bundle

clean:
	rm -rf $(VENV) build dist target python/pinhold/*.so

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'maturin>=1.9.4,<2' numpy uv
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.base
	$(BIN)/pip install --quiet -r $<
	touch $@
