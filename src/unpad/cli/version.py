"""What `--version` prints: enough for a bug report, without loading a back end."""

import platform
from importlib import metadata

import unpad
from unpad import machine


def describe() -> str:
    installed = {name: _version(name) for name in ("torch", "triton")}
    torch = ", ".join(f"{name} {version}" for name, version in installed.items() if version)
    if not installed["torch"]:
        torch = "not installed"
    elif machine.has_nvidia_driver():
        torch += "; the default if it can use the NVIDIA GPU here"
    else:
        torch += "; no NVIDIA GPU here, so used only when asked for"
    threads = machine.usable_cores()
    return (
        f"unpad {unpad.__version__}\n"
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}\n"
        f"native back end: {machine.instruction_set()}, {threads} thread{'s' * (threads > 1)}\n"
        f"torch back end: {torch}\n"
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
