name: nightly

# Never on a pull request: that would run a stranger's code on the card's machine.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: python3 -m venv .venv && .venv/bin/pip install nox
      - run: .venv/bin/nox -s gpu -- --soak 5
      - run: .venv/bin/nox -s nightly -- --device cuda
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports
          path: |
            reports/gpu
            reports/nightly
          retention-days: 90
