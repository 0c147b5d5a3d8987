name: tests

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        session: [tests, wheel, vllm, lint]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: reports-${{ matrix.session }}
          path: |
            reports/wheel
            reports/vllm
          if-no-files-found: ignore
