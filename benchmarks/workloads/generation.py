"""Speed of reading prompts and of generating."""

from benchmarks.engines import race
from benchmarks.tasks import Batch, Decode, Prompt
from benchmarks.workload import Target

WORKLOADS = [
    race("decode-135m-q8_0", Decode("135m-q8_0", 128), Target("ratio", 1.5)),
    race("decode-135m-q4_0", Decode("135m-q4_0", 128), Target("ratio", 1.7)),
    race("decode-1b-q8_0", Decode("1b-q8_0", 32), Target("share", 0.7)),
    race("decode-1b-q4_0", Decode("1b-q4_0", 32), Target("share", 0.7)),
    race("prompt-135m-q8_0", Prompt("135m-q8_0", 512), Target("ratio", 2)),
    race("prompt-135m-q4_0", Prompt("135m-q4_0", 512), Target("ratio", 2.5)),
    race("prompt-1b-q8_0", Prompt("1b-q8_0", 512), Target("ratio", 2)),
    race("prompt-1b-q4_0", Prompt("1b-q4_0", 512), Target("ratio", 2.5)),
    race("decode-1b-q4_k_m", Decode("1b-q4_k_m", 32), Target("ratio", 1.4)),
    race("prompt-1b-q4_k_m", Prompt("1b-q4_k_m", 512), Target("ratio", 2.3)),
    race("decode-mamba-q8_0", Decode("mamba-q8_0", 128), Target("ratio", 1.3)),
    race("prompt-mamba-q8_0", Prompt("mamba-q8_0", 512), Target("ratio", 2)),
    race("batch16-135m-q8_0", Batch("135m-q8_0", 16, 128, 128), Target("ratio", 2.5)),
    race("depth4096-135m-q8_0", Decode("135m-q8_0", 64, depth=4096), Target("ratio", 2)),
]
