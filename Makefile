# Each target makes the virtual environment that it needs.
PYTHON ?= python3
OLDEST_TORCH = 2.9.1
# A worker that crashes or hangs fails the run at once, and is not tried again.
PYTEST_FLAGS = -q -n 2 --dist loadfile --max-worker-restart 0
# Those that need no library but torch, or skip without it.
CORE_TESTS = tests/test_torch_contract.py $(addprefix tests/,costs fake hardware memory model shape_prop simulate studies tracing utils what_if)

.PHONY: demo test lint test-oldest benchmark clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest $(PYTEST_FLAGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m pytest $(PYTEST_FLAGS) $(CORE_TESTS)

benchmark: .venv-test/ready
	.venv-test/bin/python -m pip install -q -r benchmarks/requirements.txt
	.venv-test/bin/python -m benchmarks.speed
	.venv-test/bin/python -m benchmarks.scale
	.venv-test/bin/python -m benchmarks.searches

clean:
	rm -rf .venv-demo .venv-test .venv-oldest

.venv-demo/ready: PACKAGES =
.venv-test/ready: PACKAGES = -r tests/requirements.txt
.venv-test/ready: tests/requirements.txt
.venv-oldest/ready: PACKAGES = torch==$(OLDEST_TORCH) 'pytest>=9' pytest-xdist hypothesis

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e . $(PACKAGES)
	touch $@
