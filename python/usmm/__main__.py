"""Runs the `usmm` command that the wheel carries."""

import os
import signal
import sys
from pathlib import Path

from usmm import _core


def main() -> None:
    """Replaces this process with the command."""
    # Python ignores SIGPIPE, which the command would inherit.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(_core.__file__).parent / "bin" / "usmm", ["usmm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
