PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without bytecode, each of the many processes that the tests start compiles Ballast again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo bench drills generate lock

test: lint ## Every check and test, end-to-end ones included
	$(BIN)/pytest --numprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.demo ## The operator at work on a local control plane; ARGS=--keep leaves it up
	@$(BIN)/ballast demo $(ARGS)

bench: $(VENV)/.dev ## The figures of docs/internals/benchmarks.md; ARGS picks some
	$(BIN)/python -m tests.benchmarks $(ARGS)

drills: $(VENV)/.dev ## Incidents on a throwaway Kubernetes; ARGS=--help says what they need
	$(BIN)/python -m tests.drills $(ARGS)

generate: $(VENV)/.dev ## Rewrite the files that are rendered from the source
	$(BIN)/python -m tests.generated

lock: $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate pyproject.toml -o requirements.lock

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml requirements.lock
	@echo "Installing Ballast and its $* dependencies into $(VENV) ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --no-compile --constraint requirements.lock --editable '.[$*]'
	@touch $@
