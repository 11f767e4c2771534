#!/usr/bin/env python3
"""Times the CUDA kernels beside PyTorch. It needs only torch; docs/internals/testing.md says how to run it."""

import sys
from pathlib import Path

from gpu_bench.command import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
