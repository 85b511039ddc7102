"""The Triton kernels behind the operators of `ops.py`. Triton is imported by the first call."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from unpad.nn import ops

MODULES = {
    "causal_conv": "conv",
    "selective_scan": "selective_scan",
    "mamba2_scan": "mamba2_scan",
    "gated_delta_rule": "gated_delta_rule",
    "gated_norm": "norm",
    "attention": "attention",
}


def _run(module: str, direction: str, *arguments: Any) -> Any:
    function = getattr(import_module(f"unpad.nn.kernels.{module}"), direction)
    # Triton launches on the current device, and autocast would change the sums' dtypes.
    with torch.cuda.device_of(arguments[0]), torch.autocast("cuda", enabled=False):
        return function(*arguments)


if find_spec("triton"):
    for _name, _module in MODULES.items():
        getattr(ops, _name).register_kernel("cuda", partial(_run, _module, "forward"))
        getattr(ops, f"{_name}_backward").register_kernel(
            "cuda", partial(_run, _module, "backward")
        )
