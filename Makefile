PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLAIN := $(VENV)/.plain
READY := $(VENV)/.ready
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
NEWEST := .venv-newest
NEWEST_PYTHON ?= $(BIN)/python
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
# The tests start many processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-all test-newest rehearse-gpu lint install reference

demo: $(PLAIN)
	$(BIN)/python -m sockeye_like.demo

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not long"

test-long: $(READY)
	$(BIN)/python $(PYTEST) -m long

test-all: test test-long

# The newest release of every dependency, looked up anew each time. Unlike pip, uv reads no constraints from pip.conf.
test-newest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(NEWEST)
	$(BIN)/uv pip install --python $(NEWEST) --upgrade --editable '.[data,dev,export,mlflow,pretrained,qlora,serve,speech,wandb]'
	$(NEWEST)/bin/python $(PYTEST)

# With every library at hand, Sockeye included, so a part that is skipped has gone wrong too.
# The tests' sitecustomize.py shortens the start of each process.
rehearse-gpu: export PYTHONPATH := $(CURDIR)/test/helpers/children$(if $(PYTHONPATH),:$(PYTHONPATH))
rehearse-gpu: $(READY)
	mkdir -p build
	$(BIN)/python -c 'from benchmarks.harness import sockeye_environment; sockeye_environment()'
	$(BIN)/python -m benchmarks.gpu --use-cpu --output build/rehearsal.json || { cat build/rehearsal.json; exit 1; }
	! grep -A 2 '"skipped"' build/rehearsal.json

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy @typechecked-files
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/python docs/flag_reference.py > docs/flags.md

install: $(READY)

$(PLAIN): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	@echo "Installing sockeye_like and PyTorch into $(VENV). The first time, this takes a few minutes."
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) .
	@touch $@

$(READY): $(PLAIN)
	@echo "Installing the extras and the tools for testing."
	@$(INSTALL) '.[data,dev,export,mlflow,pretrained,qlora,serve,speech,wandb]'
	@touch $@
