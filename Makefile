# Each target sets up whatever it needs, on a fresh machine too.

PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
OLDEST := $(abspath $(VENV))-oldest
NATIVE := $(wildcard adapters/_transport/native/*.[ch])
NO_SHARING := RANKGROUP_SHARED_MEMORY=0
ON_OLDEST := tests/unit/test_store.py tests/backends/test_torch.py \
	$(patsubst %,tests/torch_backend/test_%.py,backend carried) \
	$(patsubst %,tests/conformance/test_%.py,groups messages process_group values) \
	--deselect tests/torch_backend/test_backend.py::test_compiled_too

export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-on-ranks test-without-ranks test-unit test-oldest test-backends test-fake soak bench lint open-mpi horovod clean

demo: $(VENV)/.demo
	OMP_NUM_THREADS=1 torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		--nproc-per-node 4 examples/group_all_reduce.py

ifdef ARGS
test: lint horovod
	pytest -q $(ARGS)
else
# Work that needs one core runs two at a time. The checks that start no ranks use the time in which ranks wait.
test:
	$(MAKE) open-mpi
	$(MAKE) --jobs 2 --output-sync $(VENV)/.test $(OLDEST)/.torch
	$(MAKE) horovod $(OLDEST)/.test
	$(MAKE) --jobs 2 test-on-ranks test-without-ranks
endif

test-on-ranks:
	pytest -q --ignore tests/unit
	$(MAKE) --jobs 1 --old-file horovod test-backends test-fake test-oldest

test-without-ranks:
	nice $(MAKE) --jobs 1 lint test-unit

test-unit: $(VENV)/.test
	pytest -q --launchers python tests/unit

test-oldest: $(OLDEST)/.test
	$(OLDEST)/bin/python -m pytest -q --launchers python,torchrun $(ON_OLDEST)

test-backends: horovod
	$(NO_SHARING) pytest -q --launchers torchrun,mpirun,horovodrun tests/conformance tests/jobs/test_soak.py

test-fake: horovod
	pytest -q --device fake tests/conformance tests/devices

soak: horovod $(VENV)/.soak
	pytest -m soak --capture=no -v $(ARGS)
	$(if $(ARGS),,$(NO_SHARING) pytest -m "soak or not soak" --capture=no -v --ignore tests/unit)
	$(if $(ARGS),,$(NO_SHARING) pytest -m soak --device fake -v)

bench: horovod $(VENV)/.bench
	python -m benchmarks $(ARGS)

lint: $(VENV)/.test
	ruff check .
	ruff format --check .
	mypy --strict adapters pytest_rankgroup.py rankgroup_command.py
	sh scripts/lint-c.sh

horovod: open-mpi $(VENV)/.test
	rankgroup install-horovod

open-mpi:
	sh scripts/install-packages.sh

$(VENV)/.demo: pyproject.toml Makefile $(NATIVE)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.demo
	$(VENV)/bin/python -m pip install --quiet --no-compile $(TORCH) --editable '.[test]'
	$(VENV)/bin/python -c 'import rankgroup._transport._native' # pip goes on if it cannot be compiled
	touch $@

$(VENV)/.soak: $(VENV)/.test
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable '.[soak]'
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable '.[bench]'
	touch $@

$(OLDEST)/.torch: scripts/install-oldest.sh
	PYTHON=$(PYTHON) sh scripts/install-oldest.sh $(OLDEST)
	touch $@

$(OLDEST)/.test: $(OLDEST)/.torch pyproject.toml
	$(OLDEST)/bin/python -m pip install --quiet --editable '.[test]'
	$(OLDEST)/bin/python -c 'import torch; assert torch.__version__.startswith("2.6."), "pip has replaced torch"'
	touch $@

clean:
	rm -rf $(VENV) $(OLDEST) .tox build dist *.egg-info adapters/_transport/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache
