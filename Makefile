PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The bridge is also compiled against this torch's headers.
NEWEST_TORCH := 2.14.1
HEADERS := build/torch-$(NEWEST_TORCH)
MODEL := --package pinhold-suite --features shuttle --test model
VALGRIND := valgrind --quiet --error-exitcode=1 --fair-sched=yes

export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python

.PHONY: run test lint soak valgrind bench develop gpu-bundle clean

run: develop
	$(BIN)/python examples/staging.py

test: develop $(VENV)/.dev $(HEADERS)
	cargo test --locked
	cargo test --locked $(MODEL)
	PINHOLD_TEST_NEWEST_TORCH=$(HEADERS)/torch $(BIN)/pytest

lint: develop $(VENV)/.dev
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked $(MODEL) -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/stubtest pinhold._native --allowlist tests/stubtest-allowlist.txt --ignore-unused-allowlist

soak:
	cargo run --locked --release --package pinhold-suite --bin soak

valgrind:
	cargo test --locked --tests --no-fail-fast --config 'target."cfg(all())".runner = "$(VALGRIND)"'

bench:
	cargo bench --locked

develop: $(VENV)/.base
	$(BIN)/maturin develop --locked --release --quiet

gpu-bundle: $(VENV)/.base
	scripts/make-gpu-bundle

clean:
	rm -rf $(VENV) build dist target python/pinhold/*.so

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'maturin>=1.9.4,<2' numpy
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.base
	$(BIN)/pip install --quiet -r $<
	touch $@

$(HEADERS): | $(VENV)/.base
	rm -rf $@.part
	$(BIN)/pip download --quiet --no-deps --dest $@.part torch==$(NEWEST_TORCH)
	$(BIN)/python -c "import glob, zipfile; \
		wheel = zipfile.ZipFile(glob.glob('$@.part/*.whl')[0]); \
		wheel.extractall('$@.part', [n for n in wheel.namelist() if n.startswith('torch/include/')])"
	rm $@.part/*.whl
	mv $@.part $@
