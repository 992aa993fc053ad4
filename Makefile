VENV := .venv
BIN := $(VENV)/bin
JOBS ?= 2
LISTEN ?= 127.0.0.1:8080

.PHONY: install run demo test test-slow lint bench clean

install: $(VENV)/.installed

run: install
	@$(BIN)/egressproxy init --if-missing
	@$(BIN)/egressproxy serve --listen $(LISTEN)

demo: install
	@$(BIN)/egressproxy demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m "not slow"

# Needs the Debian packages in tests/tools/*.apt.
test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Needs the Debian packages in benchmarks/packages.apt.
bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.compare

clean:
	rm -rf $(VENV) .tools build dist

$(BIN)/python:
	@python="$$(sh scripts/find-python)" && echo "Using $$python" && "$$python" -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@ $(VENV)/.installed
