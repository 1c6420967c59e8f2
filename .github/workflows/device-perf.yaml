# Times the suite on one self-hosted runner for each architecture, which has that name as a label.
# docs/benchmarking.md describes every command here.
name: Device performance

on:
  schedule:
    - cron: "17 2,10,18 * * *"
  workflow_dispatch:
    inputs:
      architectures:
        description: all, a comma list or a JSON array
        type: string
        default: all
      requested-models:
        description: all, a comma list or a JSON array
        type: string
        default: all
      platform:
        description: Platform
        type: choice
        options: [Ubuntu 22.04, Ubuntu 24.04]
        default: Ubuntu 24.04
      build-type:
        description: Build type
        type: choice
        options: [Release, Debug, RelWithDebInfo, ASan, TSan]
        default: Release
      enable-lto:
        description: Optimise at link time
        type: boolean
        default: false
      reset-baseline:
        description: Make these results the baseline, even if they are slower
        type: boolean
        default: false
  workflow_call:
    inputs:
      architectures:
        type: string
        default: all
      requested-models:
        type: string
        default: all
      platform:
        description: Ubuntu 22.04 or Ubuntu 24.04
        type: string
        default: Ubuntu 24.04
      build-type:
        description: Release, Debug, RelWithDebInfo, ASan or TSan
        type: string
        default: Release
      enable-lto:
        type: boolean
        default: false
      reset-baseline:
        type: boolean
        default: false

permissions:
  contents: read

defaults:
  run:
    shell: bash -eo pipefail -l {0}

# A scheduled run has no inputs.
env:
  ARCHITECTURES: ${{ inputs.architectures || 'all' }}
  MODELS: ${{ inputs.requested-models || 'all' }}
  BUILD_TYPE: ${{ inputs.build-type || 'Release' }}
  LTO: ${{ inputs.enable-lto && 'ON' || 'OFF' }}
  FLAVOUR: ${{ inputs.platform || 'Ubuntu 24.04' }}-${{ inputs.build-type || 'Release' }}-${{ inputs.enable-lto && 'lto' || 'plain' }}
  # Drivers are not built with the sanitizers.
  ASAN_OPTIONS: detect_leaks=0:protect_shadow_gap=0
  TSAN_OPTIONS: ignore_noninstrumented_modules=1

jobs:
  build:
    runs-on: ${{ inputs.platform == 'Ubuntu 22.04' && 'ubuntu-22.04' || 'ubuntu-24.04' }}
    timeout-minutes: 60
    outputs:
      selection: ${{ steps.select.outputs.selection }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-file: environment.yml
          cache-environment: true
      - name: Build the wheel, which holds the command
        run: >
          CMAKE_PREFIX_PATH="$CONDA_PREFIX" pip wheel . --no-deps --no-build-isolation --wheel-dir dist
          --config-settings cmake.build-type="$BUILD_TYPE"
          --config-settings cmake.define.CMAKE_INTERPROCEDURAL_OPTIMIZATION="$LTO"
      - run: pip install --no-deps --target build/wheel dist/*.whl
      - name: Check the names that were asked for
        id: select
        run: >
          build/wheel/pumice/bin/pumice bench benchmarks/suite.toml --list
          --architecture "$ARCHITECTURES" --requested-models "$MODELS"
          | sed 's/^/selection=/' >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ env.FLAVOUR }}
          path: dist/*.whl

  measure:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        architecture: ${{ fromJSON(needs.build.outputs.selection).architectures }}
    # No device is an android-baseline, so only its counters are gated.
    runs-on: ${{ matrix.architecture == 'android-baseline' && 'ubuntu-24.04' || matrix.architecture }}
    timeout-minutes: 120
    concurrency: device-perf-${{ matrix.architecture }}
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      MODE: ${{ matrix.architecture == 'android-baseline' && '--counters-only' || '--require-device' }}
      PUMICE: build/wheel/pumice/bin/pumice
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-file: environment.yml
          cache-environment: true
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ env.FLAVOUR }}
          path: dist
      - uses: actions/cache/restore@v4
        with:
          path: build/perf
          key: perf-${{ matrix.architecture }}-${{ env.FLAVOUR }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: perf-${{ matrix.architecture }}-${{ env.FLAVOUR }}-
      - run: pip install --no-deps --target build/wheel dist/*.whl
      - run: mkdir -p build/perf
      - run: python benchmarks/export_suite.py
      - if: inputs.reset-baseline
        run: rm -f build/perf/baseline.json
      - name: Benchmark
        run: >
          "$PUMICE" bench benchmarks/suite.toml "$MODE" --architecture "$ARCHITECTURE"
          --requested-models "$MODELS" --output results.json --history build/perf/history.jsonl
      - name: Compare with the baseline
        if: ${{ !cancelled() && hashFiles('results.json') != '' }}
        run: >
          "$PUMICE" compare build/perf/baseline.json results.json --accept
          --markdown "$GITHUB_STEP_SUMMARY" --csv comparison.csv
      - name: Draw the trend
        if: ${{ !cancelled() && hashFiles('results.json') != '' }}
        run: >
          "$PUMICE" history build/perf/history.jsonl --html trend.html
      - if: ${{ !cancelled() && hashFiles('results.json') != '' }}
        uses: actions/cache/save@v4
        with:
          path: build/perf
          key: perf-${{ matrix.architecture }}-${{ env.FLAVOUR }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.architecture }}-${{ env.FLAVOUR }}
          path: |
            results.json
            comparison.csv
            trend.html
            build/perf
