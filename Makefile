PYTHON ?= python3
BIN := .venv/bin
IMAGE ?= connectomap
# Docker where its engine runs; else Buildah, which needs neither an engine nor a registry.
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)

.PHONY: install demo test lint docs bench image sif publish test-containers test-cluster test-faults test-gpu test-install

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

demo: install
	$(BIN)/connectomap-demo build/demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m bids_app.descriptors markdown > docs/options.md
	$(BIN)/python -m bids_app.descriptors boutiques > boutiques.json
	$(BIN)/python -m bids_app.api_reference > docs/api.md

bench: install build/peers/installed
	$(BIN)/python -m benchmarks $(ONLY)

build/peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --requirement $<
	touch $@

image:
	.ci/build-image $(ENGINE) $(IMAGE) build/connectomap.tar $(BUILD_ARGS)

sif: image
	apptainer build --force --mksquashfs-args "-Xcompression-level 1" build/connectomap.sif Singularity.def

publish:
	$(ENGINE) push $(IMAGE)

# Uses the system's Python if there is no .venv. Test modules that lack a package are reported.
test-gpu: GPU_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	$(GPU_PYTHON) -c "from bids_app.device import select_device; select_device('cuda')"
	$(GPU_PYTHON) -m pytest -m cuda --continue-on-collection-errors; status=$$?; \
	$(GPU_PYTHON) -m benchmarks gpu && exit $$status

test-containers: install sif
	ENGINE=$(ENGINE) IMAGE=$(IMAGE) $(BIN)/pytest -m containers

test-cluster test-faults test-install: test-%: install
	$(BIN)/pytest -m $*
