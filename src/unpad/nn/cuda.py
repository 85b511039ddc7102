"""The Triton kernels behind the operators of `ops.py`. Triton is imported by the first call."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from unpad.nn import ops


def _run(op: str, direction: str, *arguments: Any) -> Any:
    function = getattr(import_module(f"unpad.nn.kernels.{op}"), direction)
    # Triton launches on the current device, and autocast would change the sums' dtypes.
    with torch.cuda.device_of(arguments[0]), torch.autocast("cuda", enabled=False):
        return function(*ops.complete(op, arguments))


if find_spec("triton"):
    for _name in ops.SIGNATURES:
        getattr(ops, _name).register_kernel("cuda", partial(_run, _name, "forward"))
        getattr(ops, f"{_name}_backward").register_kernel("cuda", partial(_run, _name, "backward"))
