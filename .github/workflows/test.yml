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
    name: Python ${{ matrix.python }}, ${{ matrix.resolution }}
    runs-on: ubuntu-24.04 # It has Chromium and Firefox, for the tests of the report.
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", resolution: lowest-direct, extras: test }
          - { python: "3.11", resolution: highest, extras: "test,lint,docs", checks: true }
          - { python: "3.12", resolution: highest, extras: test }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - run: uv pip install --torch-backend cpu --resolution ${{ matrix.resolution }} --editable ".[${{ matrix.extras }}]"
      - run: pytest -n 2 -m "" # With the slow tests.
      - if: matrix.checks
        run: |
          ruff check .
          ruff format --check .
          mypy src
          sphinx-build -W docs docs/_build
