PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# Kept for tests/test_installed.py, which then needs no index.
WHEELS := .venv/wheels
# Whole files go to parallel workers, in the order that tests/conftest.py gives. ARGS=-n0 runs without workers.
IN_WORKERS := --numprocesses=auto --dist=loadfile --no-loadscope-reorder
INSTALL_TOOLS := buildah debootstrap nft cc ip unshare git
INSTALL_PACKAGES := buildah debootstrap nftables gcc libc6-dev iproute2 util-linux git debian-archive-keyring

.PHONY: demo test test-long test-install test-gpu unit fuzz bench chaos lint docs generate lock clean

demo: $(READY)
	$(BIN)/gpuslice demo $(ARGS)

test: $(READY)
	$(BIN)/pytest $(IN_WORKERS) -m "not long" $(ARGS)

# The tests that take most CPU time. docs/lab.md lists them.
test-long: $(READY)
	$(BIN)/pytest $(IN_WORKERS) -m long $(ARGS)

# The image, built by buildah, and the chart as pods. It needs root, on Debian.
test-install: $(READY)
	@[ "$$(id -u)" = 0 ] || { echo "make test-install needs root" >&2; exit 1; }
	@for tool in $(INSTALL_TOOLS); do command -v $$tool > /dev/null || \
		{ apt-get update && apt-get install --yes --no-install-recommends $(INSTALL_PACKAGES); exit; }; done
	$(BIN)/pytest $(IN_WORKERS) --maxprocesses=2 tests/install $(ARGS)

# These need a real GPU, and fill most of it, so `make test` leaves them out.
test-gpu: $(READY)
	$(BIN)/pytest tests/gpu $(ARGS)

unit: $(READY)
	$(BIN)/pytest $(IN_WORKERS) --maxprocesses=2 -m "not long" tests/unit $(ARGS)

# The parsers' property tests, with fresh random input. A failure prints the smallest input that shows it.
fuzz: $(READY)
	GPUSLICE_FUZZ_EXAMPLES=$(or $(EXAMPLES),5000) $(BIN)/pytest tests/unit/test_fuzz.py tests/unit/advice/test_remedies.py --timeout=0 $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(if $(TRACES),--traces "$(TRACES)") $(ARGS)

chaos: $(READY)
	$(BIN)/python -m gpuslice.lab.chaos $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link or anchor fails it.
docs: $(READY)
	$(BIN)/mkdocs build

# What this writes is committed; a test fails when it is out of date.
generate: $(READY)
	$(BIN)/python -m grpc_tools.protoc -I enforcer --python_out=enforcer --pyi_out=enforcer enforcer/gpuslice_enforcer/proto/*.proto
	$(BIN)/python -m grpc_tools.protoc -I . --python_out=. --pyi_out=. gpuslice/lab/standin/plugins/proto/*.proto
	$(BIN)/python -m gpuslice.kube.crd > manifests/sharingpolicy-crd.yaml
	$(BIN)/python -m gpuslice.lab.install.helm > manifests/gpuslice.yaml
	$(BIN)/python -m manual.reference

lock: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --all-extras --group dev \
		--custom-compile-command "make lock" --output-file requirements.lock pyproject.toml

clean:
	rm -rf .venv dist site .*_cache .hypothesis

$(READY): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gpuslice needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	rm -rf $(WHEELS)
	$(BIN)/pip download --quiet --disable-pip-version-check --require-hashes --no-deps -r requirements.lock --dest $(WHEELS)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps $(WHEELS)/*
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@
