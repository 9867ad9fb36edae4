# Each target installs its dependencies in $(VENV). The only prerequisite is Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# The pip extra for this machine's GPU, if any. CUDA 13 requires driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && NF == 2 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "[cuda]" : "[cuda12]") }')

.PHONY: setup demo test test-all test-gpu test-compile gpu-report peers bench bench-accuracy bench-folders bench-forms bench-heads \
	bench-onnx bench-scaling lint

setup: $(VENV)/.installed

demo: setup
	$(BIN)/python train.py --config configs/demo.py --workdir runs/demo
	$(BIN)/python evaluate.py --workdir runs/demo --split test
	@echo "Predictions: runs/demo/predictions.png"

test: $(VENV)/.group-test
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder \
		-m 'not exhaustive' --jaxtyping-packages=attnseg.ops,beartype.beartype $(ARGS)

test-all: peers
	$(MAKE) test ARGS="-m ''"

test-gpu: $(VENV)/.group-test
	nvidia-smi -L
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -m pytest tests/test_gpu.py tests/ops/test_dispatch.py -k 'gpu or cuda' $(ARGS)

# Uses a separate virtual environment: without a driver, the CUDA plugin can crash other JAX programs.
test-compile:
	$(MAKE) test VENV=$(VENV)-cuda CUDA='[cuda]' ARGS="tests/test_gpu_compilation.py --dist load $(ARGS)"

gpu-report: peers $(VENV)/.group-test
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

# Installs PyTorch and the other reference libraries that tests and benchmarks compare against.
peers: $(VENV)/.group-peers

bench: peers
	$(BIN)/python -m benchmarks $(if $(JSON),--json '$(JSON)') $(ARGS)

bench-accuracy: peers
	$(BIN)/python -m benchmarks.accuracy '$(CAMVID)' $(ARGS)

bench-folders: setup
	$(BIN)/python -m benchmarks.check_and_predict $(ARGS)

bench-forms: peers
	$(BIN)/python -m benchmarks.implementations $(ARGS)

bench-heads: setup
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m benchmarks.heads $(ARGS)

bench-onnx: peers
	$(BIN)/python -m benchmarks.onnx_export $(ARGS)

bench-scaling: setup
	$(BIN)/python -m benchmarks.scaling $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "attnseg needs Python 3.11 or later. Set PYTHON, for example: make demo PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable '.$(CUDA)'
	@touch $@

# A dependency group is resolved together with attnseg, so that PyTorch and JAX use the same CUDA library versions.
$(VENV)/.group-%: $(VENV)/.installed
	@test '$*$(CUDA)' != 'peers[cuda12]' || { echo "PyTorch's CUDA 13 libraries would overwrite JAX's CUDA 12 ones. Update the driver, or for the CPU add: VENV=.venv-cpu CUDA="; exit 1; }
	$(INSTALL) --editable '.$(CUDA)' --group $*
	@touch $@
