"""Compiles the kernels of packed matrices for sm_80, sm_90 and sm_120, with no GPU.

Run it without TRITON_INTERPRET. It prints each kernel's registers, spills and shared memory, and
fails if one spills more than eight. Arguments name block types, and "variants" takes every other
branch of the kernels with one type. By default it takes everything.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton

from tests.support.compile_kernels import check_pipelining, compile_in_place_of_launching
from unpad.backends.torch import packed
from unpad.backends.torch.kernels import quantised
from unpad.backends.torch.kernels.epilogue import Stage

WIDTH, EXPERTS, ACTIVE = 4096, 8, 2
GATED = Stage("silu", WIDTH // 2)


def matrix_of(dtype, outputs=WIDTH, columns=range(WIDTH)):
    return packed.PackedMatrix.empty(dtype, outputs, columns, torch.tensor(packed.codebook(dtype)))


def run_projection(matrix, floats=torch.bfloat16):
    x, out = (torch.empty(64, it, dtype=floats) for it in (matrix.inputs, WIDTH // 2))
    quantised.matvec(matrix, x[:1], out[:1], stage=GATED, norm=torch.empty(WIDTH), eps=1e-5)
    for rows in (8, 64):
        quantised.matmul(matrix, x[:rows], out[:rows], 132, stage=GATED)
    quantised.unpack(matrix, x)


def run_experts(stack, stage, bias):
    x = torch.empty(64 * (1 if stage.function else ACTIVE), WIDTH, dtype=torch.bfloat16)
    out, routes = x.new_empty(64 * ACTIVE, WIDTH >> bool(stage.up)), torch.empty(64, 2 * ACTIVE)
    lists = torch.empty(EXPERTS, 64, dtype=torch.int32)
    quantised.matvec(stack, x[: len(x) // 64], out[:ACTIVE], bias, stage, routes=routes[:1])
    for pairs in (16, 64):
        quantised.multiply_lists(stack, x, out, bias, stage, routes, lists, lists[:, 0], pairs)


def run_variants(dtype="q4_k"):
    matrix, x = matrix_of(dtype), torch.empty(8, WIDTH, dtype=torch.bfloat16)
    for floats in (torch.float16, torch.float32):
        run_projection(matrix, floats)
    for columns in (range(1376, 2752), range(50, 490), range(256)):  # a rank's, or a small model's
        run_projection(matrix_of(dtype, columns=columns))
    quantised.matvec(matrix, x[:1], x[:1], x[0], residual=x[:1])
    for processors in (1, 132):
        quantised.matmul(matrix, x, x, processors, x[0], Stage("gelu_tanh"), x)
    for rows in (1, 8):  # the LM head and the embedding of a large vocabulary
        quantised.multiply(table := matrix_of(dtype, 262_144), x[:rows], torch.float32, 132)
    quantised.unpack(table, x, torch.empty(8, dtype=torch.int32))
    stack, bias = matrix_of(dtype, EXPERTS * WIDTH), torch.empty(EXPERTS, WIDTH)
    reordered = replace(stack, order=torch.empty(EXPERTS, WIDTH, dtype=torch.int32))
    run_experts(stack, GATED, None)
    run_experts(stack, Stage("silu", 1, 1.7, 7.0), bias)
    run_experts(reordered, Stage("identity"), None)
    run_experts(reordered, Stage(), bias)


def main(names):
    spilling = []

    def inspect(binary):
        check_pipelining(binary)
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary.asm["cubin"])
            file.flush()
            command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
            usage = subprocess.check_output(command, text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        line = f"{name} {binary.name} sm_{binary.metadata.target.arch}: {registers} registers, "
        print(line + f"{stack} bytes spilled, {binary.metadata.shared} shared", flush=True)
        spilling.extend([line] * (stack > 32))
        # The decoders read bytes as subnormal floats, which an instruction with .ftz takes for 0.
        assert not re.search(r"(mul|fma)\S*\.ftz", binary.asm["ptx"])

    compile_in_place_of_launching(True, (80, 90, 120), inspect)
    for name in names or (*packed.LAYOUTS, "variants"):
        run_variants() if name == "variants" else run_projection(matrix_of(name))
    assert not spilling, spilling


if __name__ == "__main__":
    main(sys.argv[1:])
