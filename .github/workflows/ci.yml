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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.15
            3.14
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - name: Allow user namespaces on this disposable runner
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run

  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Allow user namespaces on this disposable runner
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: docker compose build
      - run: scripts/test-long tests/long/test_docker.py
        env:
          WORKSHED_IMAGE: workshed
      - run: helm lint --strict deploy/helm/workshed --set image=workshed --set secret=workshed
