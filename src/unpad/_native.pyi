# The compiled module checks its own arguments; csrc/bindings lists what it has.
from typing import Any

def __getattr__(name: str) -> Any: ...
