# Checks a kernel in four shards, and merges them. Copy it to .github/workflows/, and edit OPTIONS.
# It expects a wheel of attncheck in wheels/.
# With no GPU, it emulates one. On runners that have one, change `runs-on` and drop --emulate.
name: Kernels
on: [push, pull_request]
permissions:
  contents: read
env:
  OPTIONS: --backend decode.py:decode --emulate sm_80 --baseline triton.json
jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false # a cancelled shard would hide the others' results
      matrix:
        shard: [0, 1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install wheels/attncheck-*.whl torch triton
      # The merged run decides. A shard that stops early leaves an incomplete report or none, and merge says so.
      - run: eval "attncheck run $OPTIONS --shard $SHARD --json results/$REPORT --out results/failures" || true
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          REPORT: shard-${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: results
          overwrite: true
  merge:
    needs: shard
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install wheels/attncheck-*.whl
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: results
          merge-multiple: true
      - run: attncheck merge results/shard-*.json --json results/all.json --junit results/all.xml --html results/all.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results
          overwrite: true
