name: Engines
on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 180
    env:
      UV_TORCH_BACKEND: cpu # gigabytes smaller
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends git ca-certificates zstd bzip2 curl
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: build-tools/engines-compiled
          key: engines-${{ hashFiles('ci/engine_check/engines.txt') }}-${{ github.run_id }}
          restore-keys: engines-${{ hashFiles('ci/engine_check/engines.txt') }}-
      - run: ci/engines --jobs 2
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: failures
          path: failures
