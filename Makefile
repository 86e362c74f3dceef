PYTHON ?= python3

.PHONY: demo test docs benchmarks

demo: .venv/demo/ready
	.venv/demo/bin/python examples/demo.py

test: .venv/test/ready
	.venv/test/bin/ruff check .
	.venv/test/bin/ruff format --check .
	.venv/test/bin/mypy
	.venv/test/bin/lint-imports
	.venv/test/bin/mkdocs build --strict
	.venv/test/bin/pytest -q -n auto --maxprocesses 8

docs: .venv/docs/ready
	.venv/docs/bin/mkdocs build --strict
	@echo "Open build/site/index.html"

# Only makes the environment. docs/benchmarks/index.md gives the commands.
benchmarks: .venv/benchmarks/ready

# One environment for each extra in setup.cfg, at the versions in constraints.txt.
.venv/%/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear .venv/$*
	.venv/$*/bin/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
