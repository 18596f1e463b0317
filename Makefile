# Each target makes its own virtual environment. Choose the interpreter with `make test PYTHON=python3.12`.
PYTHON ?= python3

.PHONY: demo test test-slow lint docs
.DELETE_ON_ERROR:

demo: .venv-demo/installed
	.venv-demo/bin/thinwire demo

# Two workers fill two cores, so BLAS gets no threads of its own.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv-test/bin/pytest -n 2 --dist loadfile $(PYTEST_ARGS)

test: .venv-test/installed
	$(PYTEST) -m "not slow"

# tests/conftest.py lists the slow tests. Those of PyTorch run once torch is in .venv-test.
test-slow: .venv-test/installed
	$(PYTEST) -m slow

lint: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy

# --strict fails on a broken link, but only prints what is wrong with a docstring; the last line fails on that too.
docs: .venv-docs/installed
	rm -rf build/pages build/site && mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs examples build/pages
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" zensical build --clean --strict 2>build/docs.log || (cat build/docs.log; false)
	! grep -E "^(griffe|mkdocstrings|mkdocs_autorefs)" build/docs.log

.venv-docs/installed: EXTRAS = [docs]
.venv-test/installed: EXTRAS = [test,lint]
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable ".$(EXTRAS)"
	touch $@
