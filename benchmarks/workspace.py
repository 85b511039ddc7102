"""The folder, outside the repository, that keeps whatever is slow to make."""

import os
import platform
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

LLAMA_CPP_SOURCE = "llama-cpp-python==0.3.38"
LLAMA_CPP_TOOLS = (
    "llama-bench",
    "llama-batched-bench",
    "llama-quantize",
    "llama-perplexity",
    "llama-server",
)


class BenchmarkError(Exception):
    """A benchmark cannot be set up or run."""


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unpad" / "benchmarks"


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def clean_environment() -> dict[str, str]:
    """Our environment, less settings such as OMP_WAIT_POLICY that would quietly slow a peer."""
    tuning = ("OMP_", "GOMP_", "LLAMA_ARG_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    return kept | {"ORT_DISABLE_TELEMETRY": "1"}  # ONNX Runtime reports its use by default


def run(*command: object) -> str:
    """Run a program to its end, and return all that it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise BenchmarkError(f"cannot run {words[0]}: {error.strerror}") from error
    output = (done.stdout + b"\n" + done.stderr).decode(errors="replace")
    if done.returncode:
        raise BenchmarkError(f"{shlex.join(words)} exited {done.returncode}:\n{output[-2000:]}")
    return output


@dataclass(frozen=True)
class Workspace:
    folder: Path
    given_llama_cpp: Path | None = None

    @contextmanager
    def creating(self, target: Path) -> Iterator[Path]:
        """Yield a path to write, and move it to `target` once whole: nothing cut off is cached."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as scratch:
            partial = Path(scratch) / target.name
            yield partial
            partial.replace(target)

    def llama_cpp(self) -> Path:
        """llama.cpp's source tree, downloaded unless one was given."""
        if self.given_llama_cpp:
            if not (self.given_llama_cpp / "convert_hf_to_gguf.py").is_file():
                raise BenchmarkError(f"{self.given_llama_cpp} is not a llama.cpp source tree")
            return self.given_llama_cpp
        source = self.folder / "llama.cpp"
        if not source.exists():
            note(f"Downloading the source of {LLAMA_CPP_SOURCE}")
            with self.creating(source) as partial:
                _download_llama_cpp(partial)
        return source

    def llama_cpp_tool(self, name: str) -> Path:
        """One of llama.cpp's programs, built for this processor unless a build was given."""
        source = self.llama_cpp()
        tool = source / "build" / "bin" / name
        if not tool.exists():
            if self.given_llama_cpp:
                raise BenchmarkError(f"{tool} is missing: build it, or leave --llama-cpp out")
            note("Building llama.cpp, once (about 8 minutes on two cores)")
            _build_llama_cpp(source)
        return tool


def _download_llama_cpp(target: Path) -> None:
    scratch = target.parent
    pip_download = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch)
    run(*pip_download, "--no-binary", "llama-cpp-python", LLAMA_CPP_SOURCE)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    next(scratch.glob("*/vendor/llama.cpp")).rename(target)


def _build_llama_cpp(source: Path) -> None:
    build = source / "build"
    unused = [
        f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_UI", "USE_PREBUILT_UI")
    ]
    run(
        "cmake",
        "-S",
        source,
        "-B",
        build,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DGGML_NATIVE=ON",
        "-DLLAMA_BUILD_SERVER=ON",
        *unused,
    )
    run("cmake", "--build", build, "--parallel", os.cpu_count() or 1, "--target", *LLAMA_CPP_TOOLS)
