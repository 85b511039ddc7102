"""Optional dependencies, and the command that installs one that is missing."""

import shlex
import sys
from importlib.util import find_spec

from unpad.errors import MissingExtraError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Checks for `modules` without importing them. `purpose` completes "torch is needed for"."""
    for module in modules:
        if find_spec(module) is None:
            # This interpreter's pip, which finds unpad installed and adds only the extra.
            command = shlex.join([sys.executable, "-m", "pip", "install", f"unpad[{extra}]"])
            raise MissingExtraError(f"{module} is needed for {purpose}: {command}", name=module)
