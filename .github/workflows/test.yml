name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # A new release of scvi-tools can break what no commit touched.

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.scvi }}
    runs-on: ubuntu-24.04 # It has Chromium, for the tests of the report.
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", scvi: "scvi-tools==1.4.*", checks: true }
          - { python: "3.12", scvi: "scvi-tools>=1.5" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install "${{ matrix.scvi }}" ".[test,lint,docs]"
      - run: pytest -n 2
      - if: matrix.checks
        run: |
          ruff check .
          ruff format --check .
          mypy src
          sphinx-build -W docs docs/_build
