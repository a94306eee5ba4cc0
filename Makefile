# Each target makes its own virtual environment, so Python 3.11+ and make are all that a machine needs.
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)

# One more than the cores, up to 8, since tests often wait on a timer or a process.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')

# Without bytecode, every process would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-full test-live check bench bench-in-flight bench-frameworks bench-history bench-jobs clean

demo: .venv/demo/ready
	@.venv/demo/bin/bulkheads demo $(if $(FOLDER),"$$FOLDER")

test: .venv/dev/ready
	.venv/dev/bin/pytest -q -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/dev/ready
	.venv/dev/bin/pytest -q -n $(WORKERS) --dist worksteal -m slow $(ARGS)

test-full: .venv/dev/ready
	BULKHEADS_FULL=1 .venv/dev/bin/pytest -q -n 2 --cold --timeout 600 $(ARGS)

test-live: .venv/dev/ready
	@tests/live/setup.sh .venv/live "$(PYTHON)"
	.venv/dev/bin/pytest -v -rP tests/live/real_model.py $(ARGS)

check: .venv/dev/ready
	.venv/dev/bin/ruff check .
	.venv/dev/bin/ruff format --check .
	.venv/dev/bin/mypy
	.venv/dev/bin/lint-imports --no-cache

bench: .venv/bench/ready
	.venv/bench/bin/python benchmarks/run.py $(ARGS)

bench-in-flight: .venv/bench/ready
	.venv/bench/bin/python benchmarks/in_flight.py $(ARGS)

bench-frameworks: .venv/bench/ready
	.venv/bench/bin/python benchmarks/frameworks.py $(ARGS)

bench-history: .venv/bench/ready
	.venv/bench/bin/python benchmarks/history.py $(ARGS)

bench-jobs: .venv/bench/ready
	.venv/bench/bin/python benchmarks/jobs.py $(ARGS)

clean:
	rm -rf .venv

.venv/demo/ready: WHAT = -e .
.venv/dev/ready: WHAT = -e '.[dev]'
.venv/bench/ready: WHAT = -e '.[dashboard,metrics,nats]' -r benchmarks/requirements.txt
.venv/bench/ready: benchmarks/requirements.txt

.venv/%/ready: pyproject.toml
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer was not found. Install it, or set PYTHON."; exit 1; }
	@echo "Setting up $(@D) ..."
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(WHAT)
	@$(@D)/bin/python -m compileall -q src/bulkheads/*/
	@touch $@
