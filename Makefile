# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/demo.stamp
	$(BIN)/python examples/photograph.py

test: .venv/dev.stamp
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench SUITES="steps minimize" DATA=~/data
bench: .venv/bench.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks $(SUITES) $(if $(DATA),--data $(DATA))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@# Only two files of it are read, as references. Its torchvision may not suit this torch.
	$(if $(filter demo,$*),,$(INSTALL) --no-deps timm)
	touch $@
