"""Compiles each training kernel as its op would launch it, with no GPU.

Run it without TRITON_INTERPRET. Arguments name the ops to compile at their true size, packed and as
a forest, for sm_80, sm_90 and sm_120. Without any it takes `QUICK`, with small tiles, which compile
several times faster.
"""

import re
import sys
from importlib import import_module
from itertools import product
from unittest.mock import patch

import torch
from triton.runtime import JITFunction

from tests.support.compile_kernels import compile_in_place_of_launching
from unpad.nn.kernels import common
from unpad.nn.ops import SIGNATURES

SMALL_TILES = {"CHUNK": 16, "BLOCK": 16, "RUN": 1}
TOKENS = 80
# The architecture, whether the batch is a forest, and the ops.
QUICK = (80, False, SIGNATURES), (90, True, SIGNATURES), (120, True, ["gated_delta_rule"])


def arguments_of(module, head_size):
    def rows(width):
        return torch.zeros(TOKENS, width, dtype=torch.bfloat16)

    zeros, offsets, x = torch.zeros, torch.tensor([0, TOKENS], dtype=torch.int32), rows(256)
    return {
        "causal_conv": (x, zeros(256, 4), zeros(256), offsets, True),
        "gated_norm": (x, x, zeros(256), 128, 1e-5),
        "selective_scan": (
            x, x, zeros(256, 16), rows(16), rows(16), zeros(256), zeros(256), x, None, offsets,
            True, False,
        ),
        "mamba2_scan": (
            x, rows(4), zeros(4), rows(128), rows(128), zeros(4), zeros(4), None, offsets, 1, 0.0,
            torch.inf, True, False,
        ),
        "gated_delta_rule": (
            x, rows(128), rows(128), rows(2), zeros(2), rows(2), zeros(2), None, offsets, 128,
            False, False,
        ),
        "attention": (x, x, x, offsets, zeros(16), torch.tensor(1), head_size, 0.1, 0, 0.1),
    }[module]  # fmt: skip


def hopper_hazards(name, ttgir):
    """The uses of wgmma that have given wrong results."""
    found, in_flight = set(), False
    if name == "_backward" and "warp_group_dot" in ttgir:
        found.add("in a scan's backward")  # see common.scan_chunk
    for layout in re.findall(r"(#mma\d*) = #ttg.nvidia_mma<{versionMajor = 3", ttgir):
        if re.search(rf"tt\.trans .*{layout}>", ttgir):
            found.add("its result is transposed")  # fla-org/flash-linear-attention#826
    for line in ttgir.splitlines():
        if re.search(r"warp_group_dot .*isAsync = true.* : tensor<", line):
            in_flight = True
        in_flight &= "pendings = 0" not in line
        if in_flight and "scf.yield" in line:
            found.add("it still reads registers as a loop goes on")  # triton-lang/triton#9433
    return found


def refuse_hazards(binary):
    assert not (found := hopper_hazards(binary.name, binary.asm["ttgir"])), (binary.name, found)


def compile_op(name, capability, forest, true_size):
    """Returns the kernels that were left out."""
    compiled = compile_in_place_of_launching(true_size, [capability], refuse_hazards)
    common.on_hopper = lambda x: capability == 90
    module = import_module(f"unpad.nn.kernels.{name}")
    arguments = arguments_of(name, 64 if true_size else SMALL_TILES["BLOCK"])
    if name != "gated_norm":
        arguments += (torch.tensor([-1], dtype=torch.int32) if forest else None,)
    sizes = {key: size for key, size in SMALL_TILES.items() if hasattr(module, key)}
    if capability == 90 and name in ("mamba2_scan", "gated_delta_rule", "attention"):
        del sizes["CHUNK"]  # it decides whether a matmul uses wgmma
    dy = arguments[0]
    known = {
        "causal_conv": (dy,),
        "gated_norm": (dy,),
        "attention": (dy, dy, torch.zeros(TOKENS, 16)),
    }
    with patch.dict(vars(module), {} if true_size else sizes):
        module.backward(*known.get(name, (dy, None)), *arguments)
        module.forward(*arguments)
    kernels = (x for x in vars(module).values() if isinstance(x, JITFunction))
    return [x for x in kernels if x.do_not_specialize and x not in compiled]


def main(names):
    missed = []
    for capability, forest, ops in (
        product((80, 90, 120), (False, True), [names]) if names else QUICK
    ):
        for name in ops:
            missed += compile_op(name, capability, forest, bool(names))
    print("not compiled:", missed)


if __name__ == "__main__":
    main(sys.argv[1:])
