"""Runs one peer: python -m benchmarks.workers MODULE.CLASS FOLDER THREADS SETTINGS

Each line of standard input names a method of the class and its arguments, in JSON. It is answered
by a line with the seconds that the call took and its result.
"""

import json
import os
import pkgutil
import sys
import time

from benchmarks.workers import ANSWER


def main(kind: str, folder: str, threads: str, settings: str) -> None:
    os.environ["RAYON_NUM_THREADS"] = threads  # the tokenizer's, which would take every core
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's, which would spin beside the peer's
    peer = pkgutil.resolve_name(f"benchmarks.workers.{kind}")(folder, int(threads), settings)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        start = time.perf_counter()
        result = getattr(peer, method)(*arguments)
        answer = [time.perf_counter() - start, result]
        print(ANSWER + json.dumps(answer, default=lambda array: array.tolist()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
