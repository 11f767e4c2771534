name: AMD
# Not on pull requests: a fork's code must not reach a self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      long:
        description: A long run with fresh seeds
        type: boolean
permissions:
  contents: read
jobs:
  check:
    runs-on: [self-hosted, linux, amd]
    timeout-minutes: 240
    env:
      ATTNCHECK_REQUIRE_DEVICE: "1"
      ATTNCHECK_LONG: ${{ inputs.long && '1' || '0' }}
    steps:
      - uses: actions/checkout@v4
      - run: ci/test
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: reproducers
          path: "**/failures/"
