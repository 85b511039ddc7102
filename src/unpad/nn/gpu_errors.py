"""Says in one line why CUDA or Triton could not run a model."""

import subprocess

from unpad.errors import MemoryBudgetError, UnpadError, UnsupportedError


def gpu_error(error: Exception) -> UnpadError:
    kind = type(error).__name__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # Triton's compiler quotes source first, and CUDA's errors end with general advice.
    cause = lines[-1 if kind == "CompilationError" else 0][:300].rstrip(".")
    if "out of memory" in cause:
        return MemoryBudgetError("the GPU is out of memory, perhaps to another program")
    if "C compiler" in cause or isinstance(error, subprocess.CalledProcessError):
        return UnsupportedError(
            f"Triton cannot compile ({cause}); it needs a C compiler and Python's headers, "
            "such as Debian's gcc and python3-dev"
        )
    return UnsupportedError(f"the GPU failed with {kind}: {cause}")
