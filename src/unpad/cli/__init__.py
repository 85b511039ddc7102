"""The `unpad` command."""

import os
import sys


def main() -> None:
    # numpy would start a spinning thread on each core, though unpad never uses its matmul.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from unpad.cli.app import run  # here, so that an early Ctrl-C shows no traceback either

        run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Python flushes once more as it exits, and would report a full disk a second time."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
