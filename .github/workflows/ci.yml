name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.sessions }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        sessions: [test]
        include:
          - os: ubuntu-latest
            sessions: lint typecheck ort_1_20 vision
          - os: ubuntu-latest
            python: "3.14"
            sessions: newest -- --slice
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python || '3.11' }}
          cache: pip
      - run: python -m pip install nox
      - run: nox --sessions ${{ matrix.sessions }}
