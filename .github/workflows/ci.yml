name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The first lints, tests, builds the manual and installs the wheel. The others are too long to go with it.
        target: ["", shipped, learns, extras, oldest]
        python: ["3.11"]
        include:
          - {target: test, python: "3.14"}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # pip clones the checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.target }}

  # Not the test suite, which needs Linux: an install, a run, a resume, and playing.
  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install .
      - run: python scripts/smoke.py
