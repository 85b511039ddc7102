"""Compiles each training kernel for sm_80 and sm_90, as its op would launch it, with no GPU.

Run it without TRITON_INTERPRET. Tiles are small, which compiles several times faster, unless
arguments name the modules to take at their true size.
"""

import sys
from importlib import import_module

import torch
from triton.runtime import JITFunction

from tests.support.compile_kernels import compile_in_place_of_launching
from unpad.nn.ops import SIGNATURES

SMALL_TILES = {"CHUNK": 16, "BLOCK": 16, "RUN": 1}
TOKENS = 80


def arguments_of(module):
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
        "attention": (x, x, x, offsets, zeros(2), torch.tensor(1), 128, 0.1, 0, 0.1),
    }[module]  # fmt: skip


def main(names):
    compiled = compile_in_place_of_launching(every_variant=bool(names))
    missed = []
    for name in names or SIGNATURES:
        module, arguments = import_module(f"unpad.nn.kernels.{name}"), arguments_of(name)
        if not names:
            vars(module).update(SMALL_TILES)
        dy = arguments[0]
        known = {
            "causal_conv": (dy,),
            "gated_norm": (dy,),
            "attention": (dy, dy, torch.zeros(TOKENS, 2)),
        }
        module.backward(*known.get(name, (dy, None)), *arguments)
        module.forward(*arguments)
        kernels = (x for x in vars(module).values() if isinstance(x, JITFunction))
        missed += [x for x in kernels if x.do_not_specialize and x not in compiled]
    print("not compiled:", missed)


if __name__ == "__main__":
    main(sys.argv[1:])
