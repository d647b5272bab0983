# Each target that needs Python sets up its own environment in .venv first.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KNNPIPE ?= $(BIN)/knnpipe
INSTALLED := $(if $(filter $(BIN)/knnpipe,$(KNNPIPE)),$(VENV)/has-all)

.PHONY: help demo fashion-mnist predict run-predict test lint bench clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 15

demo: $(INSTALLED) ## Make example data and classify it
	$(KNNPIPE) make-data --config configs/example-data.toml
	$(KNNPIPE) predict --config configs/predict.toml

FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

fashion-mnist: $(INSTALLED) ## From the IDX files to the accuracy: [FASHION_MNIST=folder]
	for part in train t10k; do \
		$(KNNPIPE) convert $(call quoted,$(FASHION_MNIST))/$$part-images-idx3-ubyte.gz --overwrite \
			--labels $(call quoted,$(FASHION_MNIST))/$$part-labels-idx1-ubyte.gz \
			--out build/fashion-mnist/$$part.zarr || { \
			echo "Install Debian's dataset-fashion-mnist, or name its folder as FASHION_MNIST." >&2; exit 2; }; \
	done
	$(KNNPIPE) predict --train build/fashion-mnist/train.zarr --test build/fashion-mnist/t10k.zarr \
		--out build/fashion-mnist/pred.zarr -k 5 --overwrite

quoted = '$(subst ','\'',$(1))'
option = $(if $(2),$(1) $(call quoted,$(2)))
PREDICT = $(KNNPIPE) predict --overwrite $(call option,--train,$(TRAIN)) \
	$(call option,--test,$(TEST)) $(call option,--out,$(OUT)) $(call option,-k,$(K)) \
	$(call option,--config,$(CONFIG))

# knnpipe knows whether its result matches the inputs and options; Make would see only times.
ifneq ($(filter predict,$(MAKECMDGOALS)),)
STALE := $(shell $(PREDICT) --check >/dev/null 2>&1 \
	$(and $(CONFIG),$(OUT),&& [ -z "$$(find $(call quoted,$(CONFIG)) -newer $(call quoted,$(OUT)) 2>/dev/null)" ]) \
	|| echo run-predict)
endif

predict: $(STALE) ## Classify unless up to date: TRAIN=... TEST=... OUT=... [K=...] [CONFIG=...]

run-predict: $(INSTALLED)
	$(PREDICT)

test: $(VENV)/has-dev ## Run the tests
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/has-dev ## Run ruff on all code, and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench ## Race the peers and update docs/performance.md; ONLY="d128 from-zarr" prints a few
	$(BIN)/python -m benchmarks $(or $(ONLY),--record)

clean: ## Remove the environment, the demo and the benchmark's data
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stem is the name of an extra in pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
