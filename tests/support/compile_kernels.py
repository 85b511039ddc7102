"""Compiles each inference kernel for sm_80 and sm_90, as the back end would launch it, with no GPU.

Run it without TRITON_INTERPRET. Arguments name the graphs of op_graphs.LARGE to take.
"""

import sys

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.support.op_graphs import LARGE, model_of, run_steps
from unpad.backends.torch import kernels, rank

SHARED_BYTES = 99 << 10  # the least that a GPU of these generations gives a program
GRAPHS = ("attention-128", "norms-and-gates-wide", "mamba-16", "delta-128", "experts-128")


class Target:
    """Stands in for the driver, with a device for each architecture."""

    capability = 80

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_in_place_of_launching(every_variant):
    """Returns the set that gathers the kernels as they are compiled."""
    target, compiled = Target(), set()
    driver.set_active(target)

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            # One variant of each is enough by default; the interpreter runs the others.
            if kernel not in compiled or every_variant:
                for target.capability in (80, 90):
                    binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
                    assert binary.asm["cubin"]
                    assert binary.metadata.shared <= SHARED_BYTES, (kernel, binary.metadata)
            compiled.add(kernel)

        return launch

    JITFunction.__getitem__ = compile_only
    return compiled


def main(names):
    compiled = compile_in_place_of_launching(every_variant=bool(names))
    rank.choose_kernels = lambda device: kernels.TritonKernels(processors=132)
    for name in names or GRAPHS:
        length = 70 if "attention" in name else 8
        run_steps(model_of(LARGE[name], 64), length, dtype="bfloat16", kv_dtype="float16")

    modules = (kernels.attention, kernels.experts, kernels.recurrent, kernels.rowwise)
    missed = [
        name
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, JITFunction) and kernel not in compiled and name.startswith("_")
    ]
    print("not compiled:", missed)


if __name__ == "__main__":
    main(sys.argv[1:])
