"""Check the matmul microkernels' inner loops with llvm-mca, for CPUs that are not at hand.

    python tools/inner_loops.py avx512_vnni avx_vnni neon_dot neon

Compiles the kernels to assembly as the build does, and prints a table for each instruction set.
Needs LLVM 19 or later, the gguf package, and a cross compiler for the other architecture.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "inner_loops"
FLAGS = "-std=c++20 -O3 -DNDEBUG -fPIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
ARM_MODELS = ("neoverse-n1", "neoverse-v1", "neoverse-v2")
# In the order of the enumeration in kernels/formats.h.
FORMATS = "F32 F16 BF16 BF12 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL IQ4_XS Q2_K Q3_K Q4_K Q5_K Q6_K"
SHOWN = ("Q8_0", "Q4_0", "Q4_K", "Unpacked", "F32", "F16", "Bf16")
ITERATIONS = 50
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qdsv]\d+\b.*\[sp\b")


@dataclass(frozen=True)
class Target:
    architecture: str
    flags: str
    multiply: str  # the instructions that multiply bytes
    models: tuple[str, ...]
    base: str | None = None  # of an extension, which has no float microkernel of its own


TARGETS = {
    "avx2": Target("x86_64", AVX2, "vpmaddubsw", ("skylake", "znver3")),
    "avx_vnni": Target("x86_64", f"{AVX2} -mavxvnni", "vpdpbusd", ("alderlake",), "avx2"),
    "avx512": Target("x86_64", AVX512, "vpmaddubsw", ("skylake-avx512",)),
    "avx512_vnni": Target(
        "x86_64", f"{AVX512} -mavx512vnni", "vpdpbusd", ("icelake-server", "znver4"), "avx512"
    ),
    "neon": Target("aarch64", "-fno-schedule-insns", "smull", ARM_MODELS),
    "neon_dot": Target("aarch64", "-march=armv8.2-a+dotprod", "sdot", ARM_MODELS, "neon"),
    "neon_i8mm": Target(
        "aarch64", "-march=armv8.2-a+dotprod+i8mm", "smmla", ARM_MODELS[1:], "neon"
    ),
}


@dataclass(frozen=True)
class Loop:
    weights: str
    rows: int
    instructions: list[str]
    multiplies: list[str]

    @property
    def spills(self) -> int:
        return sum(bool(VECTOR_ON_STACK.search(line)) for line in self.instructions)


def output_of(*command: str, given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def assemble(name: str, source: str, compiler: str | None) -> str:
    target = TARGETS[name]
    native = platform.machine() == target.architecture
    command = (compiler or ("g++" if native else f"{target.architecture}-linux-gnu-g++")).split()
    output = BUILD / f"{name}_{source}.s"
    output_of(
        *(["ccache"] if shutil.which("ccache") else []),
        *command,
        *f"{FLAGS} {target.flags} -DUNPAD_SIMD={name} -S".split(),
        *(f"-DUNPAD_TARGET_{it.upper()}" for it in {name, target.base or name}),
        *(
            f"-I{ROOT / 'csrc'}",
            f"-I{BUILD}",
            "-o",
            str(output),
            str(ROOT / f"csrc/kernels/{source}.cpp"),
        ),
    )
    return output.read_text()


def innermost_loop(function: str, multiply: str) -> list[str]:
    """Return the innermost loop that has the most multiply instructions."""
    lines = [re.split(r"\s(?://|# )", line)[0].strip() for line in function.splitlines()]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    loops = {}
    for end, line in enumerate(lines):
        start = labels.get(line.split()[-1], end) if line else end
        if count := sum(multiply in inside for inside in lines[start:end]):
            loops[start, end] = count
    inner = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    start, end = max(inner, key=loops.__getitem__)
    return [line for line in lines[start : end + 1] if line and line[0] not in ".#/"]


def loops_of(assembly: str, kernel: str, multiply: str) -> Iterator[Loop]:
    functions = re.findall(rf"^(_Z\w*{kernel}[\w.]*):(.*?)\.cfi_endproc", assembly, re.M | re.S)
    names = output_of("c++filt", given="\n".join(name for name, _ in functions)).splitlines()
    names_of_formats = dict(enumerate(FORMATS.split()))
    for name, (_, body) in zip(names, functions, strict=True):
        shape = re.search(rf"{kernel}<(.*?), (\d+)(?:, [\w:()]+)?>\(", name)
        if not shape or multiply not in body:  # one row has no use for smmla
            continue
        packed = re.search(r"Format\)(\d+)", shape[1])
        floats = re.search(r"(\w+)Weights", shape[1])
        weights = (
            names_of_formats.get(int(packed[1]), f"Format {packed[1]}")
            if packed
            else floats[1]
            if floats
            else "Unpacked"
        )
        lines = innermost_loop(body, multiply)
        yield Loop(weights, int(shape[2]), lines, [line for line in lines if multiply in line])


def simulate(lines: list[str], architecture: str, model: str) -> tuple[float, float]:
    """Cycles for an iteration, and the least that the ports and the front end allow."""
    report = output_of(
        shutil.which("llvm-mca-19") or "llvm-mca",
        *f"-mtriple={architecture} -mcpu={model} -iterations={ITERATIONS}".split(),
        *("-all-views=false", "-summary-view"),
        given="\n".join(lines),
    )
    figures = dict(re.findall(r"(.+): +([\d.]+)", report))
    return float(figures["Total Cycles"]) / ITERATIONS, float(figures["Block RThroughput"])


def report(name: str, compiler: str | None) -> None:
    target = TARGETS[name]
    loops = list(
        loops_of(assemble(name, "integer_matmul", compiler), "integer_microkernel", target.multiply)
    )
    if not target.base:
        fused = "fmla" if target.architecture == "aarch64" else "vfmadd"
        loops += loops_of(assemble(name, "float_matmul", compiler), "float_microkernel", fused)
    spilling = sorted({f"{loop.weights} x {loop.rows}" for loop in loops if loop.spills})
    print(f"\n{name}: {len(loops)} loops. Vectors on the stack: {', '.join(spilling) or 'none'}")
    print("Cycles for an iteration / bound of all its instructions / bound of its multiplies\n")
    print(f"| Weights | Rows | Multiplies | Instructions | {' | '.join(target.models)} |")
    print("|---" * (4 + len(target.models)) + "|")
    for weights in SHOWN:
        # Several kernels can share a name: report the one with the least overhead per multiply.
        kind = sorted(
            (loop for loop in loops if loop.weights == weights),
            key=lambda loop: len(loop.instructions) / len(loop.multiplies),
        )
        sizes = sorted({loop.rows for loop in kind})
        for rows in sorted({*sizes[: weights != "Unpacked"], *sizes[-1:]}):
            loop = next(loop for loop in kind if loop.rows == rows)
            cells = [weights, str(rows), str(len(loop.multiplies)), str(len(loop.instructions))]
            for model in target.models:
                cycles, bound = simulate(loop.instructions, target.architecture, model)
                _, multiplies = simulate(loop.multiplies, target.architecture, model)
                cells.append(f"{cycles:.0f} / {bound:.0f} / {multiplies:.0f}")
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check the matmul inner loops with llvm-mca.")
    parser.add_argument("sets", nargs="+", choices=list(TARGETS))
    parser.add_argument("--compiler", help="such as 'clang++ --target=aarch64-linux-gnu'")
    arguments = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    generator = ROOT / "csrc" / "generate_codebooks.py"
    output_of(sys.executable, str(generator), str(BUILD / "gguf_codebooks.h"))
    for instruction_set in arguments.sets:
        report(instruction_set, arguments.compiler)
