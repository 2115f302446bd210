# Each job is one script of .ci/, which installs what it needs. .ci/run runs them all locally.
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
  ci:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # The sanitizers switch address randomisation off, which the default profile forbids.
      options: --security-opt seccomp=unconfined
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        job: [lint, cpu, cuda, hip, sanitize, fuzz, packages]
    env:
      CCACHE_DIR: /tmp/ccache
    steps:
      # Without git, the checkout would be an archive and not a repository.
      - run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ matrix.job }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.job }}-
      # For conda-forge's current Abseil.
      - if: matrix.job == 'packages'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/${{ matrix.job }}
