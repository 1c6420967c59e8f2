# Times the suite on one self-hosted runner for each architecture, which has that name as a label.
# The repository's variable PERF_RUNNERS lists those labels, as a JSON array.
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
      first-baseline:
        description: Make these results the baseline of the models that have none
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
      first-baseline:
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
  PLATFORM: ${{ inputs.platform || 'Ubuntu 24.04' }}
  BUILD_TYPE: ${{ inputs.build-type || 'Release' }}
  LTO: ${{ inputs.enable-lto && 'ON' || 'OFF' }}
  FLAVOUR: ${{ inputs.platform || 'Ubuntu 24.04' }}-${{ inputs.build-type || 'Release' }}-${{ inputs.enable-lto && 'lto' || 'plain' }}
  # Drivers are not built with the sanitizers.
  ASAN_OPTIONS: detect_leaks=0:protect_shadow_gap=0
  TSAN_OPTIONS: ignore_noninstrumented_modules=1

jobs:
  build:
    runs-on: ubuntu-24.04
    # An image outlasts the hosted runner of its release.
    container: ${{ inputs.platform == 'Ubuntu 22.04' && 'buildpack-deps:jammy' || '' }}
    timeout-minutes: 60
    outputs:
      selection: ${{ steps.select.outputs.selection }}
    steps:
      - name: Check the inputs
        run: |
          if [[ ! "$PLATFORM/$BUILD_TYPE" =~ ^Ubuntu\ 2[24]\.04/(Release|Debug|RelWithDebInfo|ASan|TSan)$ ]]; then
            echo "::error::The platform is Ubuntu 22.04 or Ubuntu 24.04, and the build type Release," \
              "Debug, RelWithDebInfo, ASan or TSan; it got $PLATFORM and $BUILD_TYPE."
            exit 2
          fi
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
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
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ env.FLAVOUR }}
          path: dist/*.whl
          if-no-files-found: error

  measure:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        architecture: ${{ fromJSON(needs.build.outputs.selection).architectures }}
    # A job for a label that no runner has would wait for a day, so it goes to a hosted one and fails.
    # There is no concurrency group, which would cancel waiting jobs: a runner takes one at a time.
    runs-on: ${{ contains(fromJSON(vars.PERF_RUNNERS || '[]'), matrix.architecture) && matrix.architecture || 'ubuntu-24.04' }}
    timeout-minutes: 120
    permissions:
      contents: write  # for the branch of baselines and histories
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      # No device is an android-baseline, so only its counters are gated.
      MODE: ${{ matrix.architecture == 'android-baseline' && '--counters-only' || '--require-device' }}
      PUMICE: build/wheel/pumice/bin/pumice
    steps:
      - name: Require a runner
        if: ${{ matrix.architecture != 'android-baseline' && !contains(fromJSON(vars.PERF_RUNNERS || '[]'), matrix.architecture) }}
        run: |
          echo "::error::No runner has the label $ARCHITECTURE. Add one, and list it in the variable PERF_RUNNERS."
          exit 3
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-file: environment.yml
          cache-environment: true
      - uses: actions/download-artifact@v8
        with:
          name: wheel-${{ env.FLAVOUR }}
          path: dist
      - run: pip install --no-deps --target build/wheel dist/*.whl
      - run: python benchmarks/export_suite.py
      - name: Benchmark
        run: >
          "$PUMICE" bench benchmarks/suite.toml "$MODE" --architecture "$ARCHITECTURE"
          --requested-models "$MODELS" --commit "$GITHUB_SHA" --output results.json
      - name: Compare with the baseline, and keep the results
        if: ${{ !cancelled() && hashFiles('results.json') != '' }}
        env:
          SERIES: ${{ matrix.architecture }}/${{ env.FLAVOUR }}
          BASELINE: ${{ inputs.reset-baseline && 'reset' || inputs.first-baseline && 'first' || 'required' }}
          # Another branch is judged, but moves no baseline unless it is asked to.
          KEEPS: ${{ github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch || inputs.first-baseline || inputs.reset-baseline }}
        run: .github/scripts/judge-results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ matrix.architecture }}-${{ env.FLAVOUR }}
          path: |
            results.json
            comparison.csv
            trend.html
