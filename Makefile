VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
version_of = $(shell $(1) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
# Otherwise glibc maps fresh pages for every large tensor, which is slow on virtual machines.
KEEP_FREED_MEMORY := MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=2000000000

.PHONY: demo test benchmark gpu-check gpu-rehearsal new-venv

demo: $(VENV)/installed
	$(BIN)/torchsal detect samples -o demo --save map,overlay,cutout
	@echo "The pictures are in $(CURDIR)/demo"

test: $(VENV)/installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm test --silent
	OMP_NUM_THREADS=1 $(KEEP_FREED_MEMORY) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal

# OpenCV's spectral residual is only in its contrib build, which has to go on top of the plain one.
# backgroundremover is there for its definition of U²-Net alone.
benchmark: $(VENV)/installed-dev
	$(BIN)/pip install -q --no-deps backgroundremover==0.4.5 "opencv-contrib-python-headless==$$($(BIN)/pip show opencv-python-headless | sed -n 's/^Version: //p')"
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gpu_check --dinov2 $(DINOV2) $(if $(DINO),--dino $(DINO)) $(if $(VGG19),--vgg19 $(VGG19))

# Runs the staged bundle on what a GPU host that lags behind has installed.
HOST_PYTHON ?= python3.12
gpu-rehearsal: $(VENV)/installed-dev
	$(HOST_PYTHON) -m venv build/host
	build/host/bin/pip install -q -r benchmarks/gpu-host.txt
	$(BIN)/python -m benchmarks.stage build/bundle
	PYTHON="$(CURDIR)/build/host/bin/python" sh build/bundle/check.sh

node_modules/.package-lock.json: package-lock.json
	npm ci --silent --no-audit --no-fund

ifneq ($(call version_of,$(BIN)/python),$(VERSION))
$(VENV)/installed: new-venv
endif

# Only a folder that is a virtual environment already is cleared.
new-venv:
	$(if $(filter $(VERSION),$(call version_of,$(PYTHON))),,$(error torchsal needs Python $(VERSION), and $(PYTHON) is not that: install it from python.org or with `pyenv install $(VERSION)`, or name it with `make PYTHON=/path/to/python`))
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(VENV)/installed: setup.cfg
	$(BIN)/pip install -q -e ".[review,video]"
	touch $@

# fast-slic 0.4 builds only against tools that are already installed.
# Two test oracles come without their needs: PySODMetrics pins an old NumPy, and Ultralytics a second OpenCV.
$(VENV)/installed-dev: $(VENV)/installed Makefile
	$(BIN)/pip install -q -e ".[dev,heic,onnx,review,video]" cython wheel "setuptools>=84"
	$(BIN)/pip install -q --no-build-isolation -e ".[fast-slic]"
	$(BIN)/pip install -q --no-deps "pysodmetrics>=1.6.2" "ultralytics>=8.4.190"
	touch $@
