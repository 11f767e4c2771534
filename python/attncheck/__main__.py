"""The `attncheck` command: the C++ program, told which Python runs FILE.py:FUNCTION."""

import os
import signal
import sys

from attncheck._native import home


def main() -> None:
    program = home() / "bin" / "attncheck"
    os.environ.setdefault("ATTNCHECK_PYTHON", sys.executable)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, ["attncheck", *sys.argv[1:]])


if __name__ == "__main__":
    main()
