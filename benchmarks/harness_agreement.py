"""Scores a small local task with lm-evaluation-harness, through the server and transformers.

pip install "lm_eval[api]"
unpad serve MODEL --kv-dtype float32 &
python -m benchmarks.harness_agreement MODEL http://127.0.0.1:8000
"""

import sys

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

CONTEXTS = ("The capital of France is", "Two and two make", "A żółw is a")
ENDINGS = (" Paris", " four", " kind of 🐢")
TOLERANCE = 1e-3


def main(model: str, url: str) -> int:
    pairs = [(context, ending) for context in CONTEXTS for ending in ENDINGS]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    served = LocalCompletionsAPI(base_url=f"{url}/v1/completions", model=model, batch_size=4)
    reference = HFLM(model, device="cpu", dtype="float32")
    both = list(zip(served.loglikelihood(requests), reference.loglikelihood(requests), strict=True))
    difference = max(abs(ours[0] - theirs[0]) for ours, theirs in both)
    same_greedy = all(ours[1] == theirs[1] for ours, theirs in both)
    print(f"{len(both)} scores differ by at most {difference:.1e}; same greedy: {same_greedy}")
    return int(difference > TOLERANCE or not same_greedy)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
