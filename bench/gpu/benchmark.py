#!/usr/bin/env python3
"""Times the CUDA kernels beside PyTorch, and needs only torch. See docs/internals/performance.md."""

import sys
from pathlib import Path

from gpu_bench.command import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
