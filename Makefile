# Each target makes its own virtual environment. Choose the interpreter with `make test PYTHON=python3.12`.
PYTHON ?= python3

.PHONY: demo test lint
.DELETE_ON_ERROR:

demo: .venv-demo/installed
	.venv-demo/bin/thinwire demo

# The PyTorch tests run once torch is in .venv-test. Two workers fill two cores, so BLAS gets no threads of its own.
test: .venv-test/installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv-test/bin/pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy

.venv-test/installed: EXTRAS = [test,lint]
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable ".$(EXTRAS)"
	touch $@
