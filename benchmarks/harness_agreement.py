"""Runs local tasks in lm-evaluation-harness, through the server and through transformers.

    pip install "lm_eval[api,hf]"
    unpad serve MODEL --kv-dtype float32 &
    python -m benchmarks.harness_agreement MODEL gsm8k.jsonl

The tasks ask GSM8K's questions in each of the harness's three ways.
"""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

TOLERANCE = 2e-3  # of a summed log-likelihood
_ASKED = "Question: {{question}}\nAnswer:"
TASKS = {
    "multiple_choice": {
        "doc_to_text": _ASKED,
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generate_until": {
        "doc_to_text": _ASKED,
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "loglikelihood_rolling": {
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder: Path, questions: Path, count: int) -> None:
    with questions.open() as lines, (folder / "rows.jsonl").open("w") as rows:
        for place, row in enumerate(map(json.loads, islice(lines, count))):
            answer, right = int(row["answer"].rpartition("####")[2].replace(",", "")), place % 3
            choices = [str(answer + offset - right) for offset in range(3)]
            row |= {"choices": choices, "right": right}
            print(json.dumps(row), file=rows)
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for kind, task in TASKS.items():
        (folder / f"{kind}.yaml").write_text(
            json.dumps({"task": kind, "output_type": kind, **data, **task})
        )


def evaluate(folder: Path, back_end: str, **arguments: object) -> dict:
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(
        back_end, arguments, tasks=list(TASKS), task_manager=tasks, bootstrap_iters=0
    )


def agree(kind: str, ours: dict, theirs: dict) -> bool:
    found, expected = (
        [sample["filtered_resps"] for sample in run["samples"][kind]] for run in (ours, theirs)
    )
    for metric in TASKS[kind]["metric_list"]:
        values = (run["results"][kind][f"{metric['metric']},none"] for run in (ours, theirs))
        print("{}: {} {:.6g}, transformers {:.6g}".format(kind, metric["metric"], *values))
    if kind == "generate_until":
        same = sum(a == b for a, b in zip(found, expected, strict=True))
        print(f"{kind}: {same} of {len(found)} texts are the same")
        return same == len(found)
    difference = np.abs(np.array(found, float) - np.array(expected, float)).max()
    print(f"{kind}: log-likelihoods differ by at most {difference:.1e}")
    return difference <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("questions", type=Path, help="JSON lines with `question` and `answer`")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--count", type=int, default=16, help="questions to ask (default: 16)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name), given.questions, given.count)
        url = f"{given.url}/v1/completions"
        ours = evaluate(folder, "local-completions", model=given.model, base_url=url, batch_size=4)
        theirs = evaluate(folder, "hf", pretrained=given.model, dtype="float32", device="cpu")
    verdicts = [agree(kind, ours, theirs) for kind in TASKS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
