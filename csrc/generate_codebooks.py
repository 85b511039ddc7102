"""Writes the GGUF types' codebooks and grids as a C++ header. The build runs it."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import quants

GRIDS = {
    "Iq1": quants.IQ1_S,
    "Iq2Xxs": quants.IQ2_XXS,
    "Iq2Xs": quants.IQ2_XS,
    "Iq2S": quants.IQ2_S,
    "Iq3Xxs": quants.IQ3_XXS,
    "Iq3S": quants.IQ3_S,
}


def array(kind: str, name: str, values: Iterable[int]) -> str:
    return f"inline constexpr {kind} k{name}[] = {{{', '.join(map(str, values))}}};\n"


def grid(name: str) -> str:
    """A grid's entries hold a 4-bit code for each weight: its level, then a 0 for its sign.

    Weight i is in byte i % 4, in the high half from the fifth on.
    """
    source = GRIDS[name]
    source.init_grid()
    levels = np.array(source.grid_map)
    codes = 2 * np.searchsorted(levels, source.grid[0, 0])
    weight = np.arange(codes.shape[1])
    entries = (codes << (weight % 4 * 8 + weight // 4 * 4)).sum(axis=1)
    # In IQ1 the sign is that of an offset of an eighth.
    signed = (8 * levels + 1, 8 * levels - 1) if name == "Iq1" else (levels, -levels)
    values = np.resize(np.column_stack(signed), 16)
    return array("int8_t", f"{name}Values", values) + array("uint32_t", f"{name}Grid", entries)


Path(sys.argv[1]).write_text(
    "// Generated from the gguf package.\n#pragma once\n#include <cstdint>\nnamespace unpad {\n"
    + array("int8_t", "Iq4Values", quants.IQ4_NL.kvalues)
    + array("int8_t", "Fp4Values", quants.MXFP4.kvalues)
    + "".join(map(grid, GRIDS))
    + "}\n"
)
