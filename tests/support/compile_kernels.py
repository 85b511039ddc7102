"""Compiles each inference kernel as the back end would launch it, with no GPU.

Run it without TRITON_INTERPRET. It takes one variant of each kernel for sm_90, and plain attention
for sm_80 and sm_120 too. Arguments name graphs of op_graphs.LARGE, as NAME or NAME:DTYPE:KV_DTYPE,
whose every variant it then compiles for all three.
"""

import json
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import unpad
from tests.backends import test_image_rows as image_rows
from tests.backends.test_named_graphs import Runner
from tests.support.op_graphs import LARGE, model_of, run_steps
from unpad.backends.torch import kernels, packed, rank
from unpad.errors import NumericalError

SHARED_BYTES = 99 << 10  # the least that a GPU of these generations gives a program
CAPABILITIES = 80, 90, 120
GRAPHS = ("attention-128", "norms-and-gates-wide", "mamba-16", "delta-128", "experts-128")
# Each of these takes other branches of some kernels, which are compiled again for it.
VARIANTS = {
    "latent-attention-20": ("attention._attend", "attention._write_cache"),
    "attention-64-sinks": ("attention._attend",),
    "experts-256-grouped": ("experts._route",),
    "experts-32-clamped": ("experts._multiply_lists", "experts._multiply_pairs"),
}


class Target:
    """Stands in for the driver, with a device for each architecture."""

    capability = 80

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_in_place_of_launching(every_variant, capabilities, inspect):
    """Returns the set that gathers the kernels as they are compiled."""
    target, compiled = Target(), set()
    driver.set_active(target)

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            # One variant of each is enough by default; the interpreter runs the others.
            if kernel not in compiled or every_variant:
                for target.capability in capabilities:
                    binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
                    assert binary.asm["cubin"]
                    assert binary.metadata.shared <= SHARED_BYTES, (kernel, binary.metadata)
                    inspect(binary)
            compiled.add(kernel)

        return launch

    JITFunction.__getitem__ = compile_only
    return compiled


def run_encoder():
    """T5's attention has both a length for each sequence and a relative bias."""
    sizes = dict(d_model=64, d_kv=64, num_heads=2, d_ff=64, num_layers=1, vocab_size=64)
    with tempfile.TemporaryDirectory() as folder:
        config = dict(sizes, model_type="t5", decoder_start_token_id=0)
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        llm = unpad.LLM(path, backend="torch", device="cpu", dtype="bfloat16", random_weights=True)
    with llm, suppress(NumericalError):  # no kernel has run, so the logits may be anything
        llm.generate([3] * 70, max_new_tokens=1)


def run_8_bit_cache():
    run_steps(model_of(LARGE["attention-128"], 64), 70, dtype="bfloat16", kv_dtype="q8_0")


def run_picture():
    """A picture's rows see each other, so each row has its own last key."""
    batch = image_rows.batch_of([(image_rows.Prompt(70, (3, 40)), slice(0, None))], every=70)
    with image_rows.backend_of(backend="torch", dtype="bfloat16", kv_dtype="float16") as backend:
        image_rows.run(Runner(backend), batch)


def run_sampler():
    """At a published vocabulary size."""
    kernels.sampler.sample(
        logits := torch.empty(2, 64, 151_936),
        torch.empty(64, dtype=torch.float64),
        torch.empty(1, 2, dtype=torch.int64),
    )
    column = torch.empty(64, 1)
    kernels.sampler.top_p_threshold(logits[0], column, column, column, column.double())


def check_pipelining(binary):
    if binary.name == "_attend" and binary.metadata.num_stages > 1:
        assert "async_copy_global_to_local" in binary.asm["ttgir"].partition("scf.for")[2]
    if binary.name in ("_attend", "_matmul"):  # on Hopper, no matmul outlasts its iteration
        step = binary.asm["ttgir"].rpartition("ttng.warp_group_dot ")[2].partition("scf.yield")[0]
        assert "warp_group_dot" not in binary.asm["ttgir"] or "pendings = 0" in step


def run_packed():
    """One block type, with its columns in another order."""
    matrix = packed.PackedMatrix.empty("q8_0", 64, range(4096), torch.empty(0, dtype=torch.uint8))
    matrix = replace(matrix, order=torch.empty(1, 4096, dtype=torch.int32))
    x = torch.empty(130, 4096, dtype=torch.bfloat16)
    for rows in (1, 8, 130):
        kernels.quantised.multiply(matrix, x[:rows], x.dtype, processors=132)


def main(names):
    capabilities = [*CAPABILITIES] if names else [90]
    compiled = compile_in_place_of_launching(bool(names), capabilities, check_pipelining)
    rank.choose_kernels = lambda device: kernels.TritonKernels(processors=132)
    run_sampler()
    for argument in names or (*GRAPHS, *VARIANTS):
        name, *types = argument.split(":")
        dtype, kv_dtype = types or ("bfloat16", "float16")
        capabilities[:] = CAPABILITIES if names or name == GRAPHS[0] else [90]
        compiled -= {attrgetter(kernel)(kernels) for kernel in VARIANTS.get(name, ())}
        length = 70 if "attention" in name else 8
        run_steps(model_of(LARGE[name], 64), length, dtype=dtype, kv_dtype=kv_dtype)
    run_packed()
    for run in (run_encoder, run_picture, run_8_bit_cache):
        compiled.discard(kernels.attention._attend)
        run()
        assert kernels.attention._attend in compiled

    modules = (
        kernels.attention,
        kernels.experts,
        kernels.quantised,
        kernels.recurrent,
        kernels.rowwise,
        kernels.sampler,
    )
    missed = [
        name
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, JITFunction) and kernel not in compiled and name.startswith("_")
    ]
    print("not compiled:", missed)


if __name__ == "__main__":
    main(sys.argv[1:])
