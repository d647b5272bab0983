# Each target that needs Python sets up its own environment in .venv first.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 10

demo: $(VENV)/has-all ## Make example data and classify it
	$(BIN)/knnpipe make-data --config configs/example-data.toml
	$(BIN)/knnpipe predict --config configs/predict.toml

test: $(VENV)/has-dev ## Run the tests
	$(BIN)/pytest -n 2

lint: $(VENV)/has-dev ## Run ruff on all code, and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench ## Race the peers and rewrite docs/performance.md; ONLY="d128 from-zarr" just prints some
	$(BIN)/python -m benchmarks $(or $(ONLY),--record)

clean: ## Remove the environment, the demo and the benchmark's data
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stem is the name of an extra in pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
