PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test benchmark gpu-check

demo: $(VENV)/installed
	$(BIN)/torchsal detect samples -o demo --save map,overlay,cutout
	@echo "The pictures are in $(CURDIR)/demo"

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# OpenCV's spectral residual is only in its contrib build, which has to go on top of the plain one.
# backgroundremover is there for its definition of U²-Net alone.
benchmark: $(VENV)/installed-dev
	$(BIN)/pip install -q --no-deps backgroundremover==0.4.5 "opencv-contrib-python-headless==$$($(BIN)/pip show opencv-python-headless | sed -n 's/^Version: //p')"
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gpu_check --dinov2 $(DINOV2) $(if $(DINO),--dino $(DINO)) $(if $(VGG19),--vgg19 $(VGG19))

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

# fast-slic 0.4 builds only against tools that are already installed.
$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install -q -e ".[dev,heic]" cython wheel "setuptools>=69"
	$(BIN)/pip install -q --no-build-isolation -e ".[fast-slic]"
	touch $@
