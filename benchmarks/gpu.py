"""The GPU benchmarks and tests, in stages of under eight minutes, the most telling first.

It runs from a clean checkout, with no network and no checkpoint. benchmarks/README.md says more.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS, PART_SECONDS = 450, 240
_GRACE_SECONDS = 15  # for an interrupted pytest to print its failures
_LOG_BYTES = 1 << 20  # for each command: Triton prints a whole kernel with each compiler error
Figures = dict[str, Any]


class Part(NamedTuple):
    """A function of a benchmark's module, or else pytest's arguments."""

    module: str | None = None
    tests: tuple[str, ...] = ()


_GENERATION, _TRAINING = Part("benchmarks.gpu_generation"), Part("benchmarks.gpu_training")
_KERNELS = sorted(
    str(path.relative_to(ROOT))
    for name in ("kernels", "packed", "8_bit_cache", "sampler", "sixteen_bits", "self_check")
    for path in ROOT.glob(f"tests/backends/torch/test_{name}.py")
)
PARTS = {
    **dict.fromkeys(("batch", "single", "single_4_bits", "batch_8_bit_cache"), _GENERATION),
    **dict.fromkeys(("unbucketed", "transformers", "cpu_buckets"), _GENERATION),
    **dict.fromkeys(("mamba_block", "training"), _TRAINING),
    "kernel_tests": Part(tests=tuple(_KERNELS)),
    "engine_tests": Part(tests=("tests/backends/torch", *(f"--ignore={it}" for it in _KERNELS))),
    "training_tests": Part(tests=("tests/nn/test_kernels.py", "tests/nn/test_models_on_a_gpu.py")),
}
STAGES = {
    "1": ("batch", "single", "single_4_bits", "mamba_block"),
    "2": ("kernel_tests",),
    "3": ("engine_tests",),
    "4": ("training_tests",),
    "5": ("transformers", "training"),
    "6": ("batch_8_bit_cache", "unbucketed"),
}
RATIOS = [("single_4_bits", "single"), ("batch_8_bit_cache", "batch")]
RATIOS += [("batch", "unbucketed"), ("batch", "transformers")]


class Session:
    """Writes results.json after each part, and log.txt as the parts print."""

    def __init__(self, folder: Path, *, rehearse: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file, self.log, self._rehearse = folder / "results.json", folder / "log.txt", rehearse
        self.results = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.results["version"] = 2
        self._stage_start = time.monotonic()  # the build counts toward the first stage
        self._environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        if rehearse:
            self._environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    def record(self, name: str, figures: Figures) -> None:
        self.results[name] = figures
        (new := self._file.with_suffix(".new")).write_text(json.dumps(self.results, indent=2))
        new.replace(self._file)
        shown = (f"{k} {v:.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
        print(f"{name}: {', '.join(shown)}", flush=True)

    def build(self) -> Figures:
        """Compiles the native module into src/, where the parts then import unpad from."""
        paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment["PYTHONPATH"] = os.pathsep.join(paths)
        options = [
            *("-G", "Ninja") * bool(shutil.which("ninja")),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DUNPAD_CODEBOOKS={ROOT / 'benchmarks/gguf_codebooks.h'}",
        ]
        start = time.monotonic()
        for step in (
            ["-S", ".", "-B", "build/gpu", *options],
            ["--build", "build/gpu", "--parallel", str(_cores())],
            ["--install", "build/gpu", "--prefix", str(ROOT / "src")],
        ):
            if failure := self._run(["cmake", *step], self._left())[0]:
                return {"failed": failure}
        return {"seconds": time.monotonic() - start}

    def run_stage(self, names: tuple[str, ...]) -> None:
        for name in names:
            start, part = time.monotonic(), PARTS[name]
            # A part that hangs leaves time for the others.
            limit = self._left() if name == names[-1] else min(self._left(), PART_SECONDS)
            if limit <= 0:
                figures: Figures = {"failed": "its stage had no time left; name it to run it alone"}
            elif part.module:
                figures = self._measure(part.module, name, limit)
            else:
                figures = self._test(part.tests, limit)
            marks = {"rehearsal": True} if self._rehearse else {}
            self.record(name, figures | marks | {"seconds": time.monotonic() - start})
        self._stage_start = time.monotonic()

    def _left(self) -> float:
        return self._stage_start + STAGE_SECONDS - time.monotonic()

    def _measure(self, module: str, name: str, limit: float) -> Figures:
        """In a process of its own, so that each starts with an empty GPU."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "figures.json")
            script = (
                f"import json, sys, {module} as part; figures = part.{name}({self._rehearse}); "
                "open(sys.argv[1], 'w').write(json.dumps(figures))"
            )
            failure, _ = self._run([sys.executable, "-c", script, str(file)], limit)
            figures = json.loads(file.read_text()) if file.exists() else {}
        return figures | ({"failed": failure} if failure else {})

    def _test(self, arguments: tuple[str, ...], limit: float) -> Figures:
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "-rs"]
        command += ["--continue-on-collection-errors", *arguments]
        if self._rehearse:
            command += ["-p", "benchmarks.interpreter"]
        elif find_spec("xdist"):
            command += ["-n", str(min(_cores(), 12))]
        failure, output = self._run(command, limit)
        figures: Figures = count_outcomes(output)
        return figures | ({"failed": failure} if failure else {})

    def _run(self, command: list[str], limit: float) -> tuple[str | None, str]:
        """Why the command failed, if it did, and what it printed."""
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n$ {' '.join(command)}\n".encode())
            start, failure = log.tell(), None
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, process_group=0, **streams
            )
            try:
                child.wait(limit)
            except subprocess.TimeoutExpired:
                failure = f"stopped after {limit:.0f} s"
                child.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):  # its own children may hold the GPU
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            printed = self.log.read_bytes()[start:]
            if len(printed) > _LOG_BYTES:
                log.truncate(start + _LOG_BYTES // 2)
                log.write(b"\n[the middle is left out]\n" + printed[-_LOG_BYTES // 2 :])
        output = printed.decode(errors="replace")
        if child.returncode and not failure:
            last = output.strip().rpartition("\n")[2].strip("= ")
            failure = f"exit status {child.returncode}: {last:.300}"
        return failure, output


def count_outcomes(output: str) -> dict[str, int]:
    """From the line that pytest prints for each test, since a killed run has no summary."""
    lines = (line for line in output.splitlines() if "::" in line)
    found = (re.search(r" (PASSED|FAILED|SKIPPED|ERROR) ", f"{line} ") for line in lines)
    return dict(Counter(f"tests {it[1].lower()}" for it in found if it))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _missing(parts: list[str], *, builds: bool) -> list[str]:
    packages = ["torch", "triton", "transformers"] * (parts != ["cpu_buckets"])
    packages += ["nanobind"] * builds
    packages += ["pytest"] * any(PARTS[name].tests for name in parts)
    missing = [name for name in packages if not find_spec(name)]
    return missing + ["cmake"] * (builds and not shutil.which("cmake"))


def _machine(gpu: str | None) -> Figures:
    found: Figures = {"gpu": gpu, "python": sys.version.split()[0]}
    for name in "torch", "triton", "transformers", "numpy":
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _gpu_name() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(query, text=True).partition("\n")[0] or None
    return None


def main() -> None:
    stages = "\n".join(f"  {name}  {', '.join(parts)}" for name, parts in STAGES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog=f"stages and their parts:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="STAGE_OR_PART", help="default: every stage")
    where = "for results.json and log.txt (default: build/gpu-results)"
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-results", help=where)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, and no GPU")
    arguments = parser.parse_args()
    names = arguments.names or list(STAGES)
    if unknown := set(names) - {*STAGES, *PARTS}:
        parser.error(f"there is no stage or part {min(unknown)}; --help lists them")
    chosen = [STAGES.get(name, (name,)) for name in names]
    parts, builds = [part for stage in chosen for part in stage], not find_spec("unpad")
    if missing := _missing(parts, builds=builds):
        parser.error(f"this needs {', '.join(missing)}, which pip installs")
    needs_gpu = not arguments.rehearse and parts != ["cpu_buckets"]
    gpu = _gpu_name() if needs_gpu else None
    if needs_gpu and not gpu:
        parser.error("nvidia-smi finds no GPU; --rehearse and cpu_buckets run without one")
    try:
        session = Session(arguments.out.resolve(), rehearse=arguments.rehearse)
    except (OSError, ValueError) as error:
        parser.error(f"--out {arguments.out} cannot hold the results: {error}")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the child ends too
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children would inherit "ignore"
    session.record("machine", _machine(gpu))
    if builds:
        session.record("build", figures := session.build())
        if "failed" in figures:
            sys.exit(f"The native module did not compile: see {session.log}")
    for stage in chosen:
        session.run_stage(stage)
        rates = {name: session.results.get(name, {}).get("tokens/s") for name in PARTS}
        pairs = [(a, b) for a, b in RATIOS if rates[a] and rates[b]]
        if {name for pair in pairs for name in pair} & set(stage):
            session.record("ratios", {f"{a} over {b}": rates[a] / rates[b] for a, b in pairs})
    if failed := [name for name in parts if "failed" in session.results[name]]:
        sys.exit(f"Failed: {', '.join(failed)}. See {session.log}")


if __name__ == "__main__":
    main()
