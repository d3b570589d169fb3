PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without bytecode, each of the many processes that the tests start compiles Ballast again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo bench drills dist generate lock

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

DIST ?= dist
VERSION = $(shell $(BIN)/python -c 'import ballast; print(ballast.__version__)')
HELM = $(shell $(BIN)/python -c 'from ballast.demo.binaries import binary; print(binary("helm"))')

dist: $(VENV)/.dist ## The files of a release, in dist/
	rm -f $(DIST)/argocd_ballast-* $(DIST)/ballast-* $(DIST)/SHA256SUMS
	$(BIN)/python -m build --outdir $(DIST)
	$(HELM) package charts/ballast --destination $(DIST)
	tar -czf $(DIST)/ballast-manifests-$(VERSION).tar.gz deploy/*.yaml
	@# The SBOM lists what the image has: the wheel and its locked dependencies, and nothing else.
	runtime=$$(mktemp -d) && trap 'rm -rf "$$runtime"' EXIT && \
		$(BIN)/python -m venv --without-pip "$$runtime" && \
		install="$(BIN)/pip --python $$runtime/bin/python install --quiet --no-compile" && \
		$$install --no-index --no-deps --find-links $(DIST) argocd-ballast && \
		$$install --constraint requirements.lock argocd-ballast && \
		$(BIN)/cyclonedx-py environment "$$runtime" --output-reproducible \
			--output-file $(DIST)/ballast-$(VERSION).cdx.json
	cd $(DIST) && shasum -a 256 argocd_ballast-* ballast-* >SHA256SUMS

generate: $(VENV)/.dev ## Rewrite the files that are rendered from the source
	$(BIN)/python -m tests.generated

lock: $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate pyproject.toml -o requirements.lock

$(VENV)/.demo $(VENV)/.dist $(VENV)/.dev: $(VENV)/.%: pyproject.toml requirements.lock
	@echo "Installing Ballast and its $* dependencies into $(VENV) ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --no-compile --constraint requirements.lock --editable '.[$*]'
	@touch $@
