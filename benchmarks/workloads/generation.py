"""Speed of prefill and decode."""

from benchmarks.engines import race
from benchmarks.tasks import Batch, Decode, Prompt, Questions
from benchmarks.workload import Target

TYPES = ("bf16", "q8_0", "q4_0", "q4_k_m")
RANDOM_TYPES = ("iq3_s", "iq2_xs", "mxfp4")


def _best(ratio: float) -> Target:
    return Target("ratio", ratio)


def _llama_cpp(ratio: float) -> Target:
    return Target("ratio", ratio, peer="llama.cpp")


WORKLOADS = [
    *(race(f"decode-135m-{t}", Decode(f"135m-{t}", 128), _best(1.35)) for t in TYPES),
    *(
        race(f"decode-1.7b-{t}", Decode(f"1.7b-{t}", 32), _best(ratio))
        for t, ratio in zip(TYPES, (1.25, 1.03, 1.1, 1.1), strict=True)
    ),
    race("decode-mamba-q8_0", Decode("mamba-q8_0", 128), _llama_cpp(1.3)),
    race("depth4096-135m-q8_0", Decode("135m-q8_0", 64, depth=4096), _llama_cpp(2)),
    race("depth8000-135m-q8_0", Decode("135m-q8_0", 64, depth=8000), Target("share", 0.85)),
    race("prompt-135m-q8_0", Prompt("135m-q8_0", 512), _best(1.6)),
    race("prompt-135m-q4_0", Prompt("135m-q4_0", 512), _best(2)),
    *(
        race(f"prompt-1.7b-{t}", Prompt(f"1.7b-{t}", 512), _best(ratio))
        for t, ratio in zip(TYPES, (1.5, 1.7, 2.2, 2.2), strict=True)
    ),
    *(
        workload
        for model in (f"random1.7b-{t}" for t in RANDOM_TYPES)
        for workload in (
            race(f"decode-{model}", Decode(model, 32), _llama_cpp(1)),
            race(f"prompt-{model}", Prompt(model, 512), _llama_cpp(2)),
        )
    ),
    race("prompt-mamba-q8_0", Prompt("mamba-q8_0", 512), _llama_cpp(2)),
    race("prompt4096-135m-q8_0", Prompt("135m-q8_0", 4096), _best(1.4)),
    race("batch16-135m-q8_0", Batch("135m-q8_0", 16, 128, 128), _best(2.5)),
    race("batch60-135m-q8_0", Batch("135m-q8_0", 60, 128, 2048), _best(2.5)),
    race("questions-135m-q8_0", Questions("135m-q8_0", 128), _best(2.5)),
]
