name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    env:
      # A push or a pull request gets every check but the slow tier, which runs at night or when started by hand.
      CHECKS: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && 'slow' || 'usual' }}
      BUILDTOOL_E2E_HOME: /home/runner/buildtool-e2e
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          fetch-depth: 0 # the interface tests run earlier releases
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - uses: actions/cache/restore@v5
        id: builds
        with:
          path: ${{ env.BUILDTOOL_E2E_HOME }}
          key: builds-${{ env.CHECKS }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: |
            builds-${{ env.CHECKS }}-
            builds-
      # The tests run as root, because the sccache-dist worker needs it.
      - name: Give the kept builds to root
        run: |
          mkdir -p "$BUILDTOOL_E2E_HOME"
          sudo chown -R root:root "$BUILDTOOL_E2E_HOME"
      - if: env.CHECKS == 'usual'
        run: sudo --preserve-env=BUILDTOOL_E2E_HOME env "PATH=$PATH" .ci/run --cov
        timeout-minutes: 120
      - if: env.CHECKS == 'slow'
        run: sudo --preserve-env=BUILDTOOL_E2E_HOME env "PATH=$PATH" .ci/run slow
        timeout-minutes: 340
      # The builds are kept after a failure too, since the next run needs the same ones.
      - name: Trim the builds, and let the cache read them
        if: ${{ !cancelled() }}
        run: |
          sudo env "PATH=$PATH" "BUILDTOOL_HOME=$BUILDTOOL_E2E_HOME" ./run gc --max-size 6G
          sudo chown -R "$USER:" "$BUILDTOOL_E2E_HOME"
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() }}
        with:
          path: ${{ env.BUILDTOOL_E2E_HOME }}
          key: ${{ steps.builds.outputs.cache-primary-key }}
