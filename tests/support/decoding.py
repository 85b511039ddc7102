"""transformers as the reference for decoding, and small models that have a tokenizer."""

import json
import shutil
import time
from functools import cache

import torch

from tests.support import zoo
from tests.support.engines import engine_of
from unpad.checkpoint import open_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_VOCAB = 1000
END = 2  # <|im_end|>


@cache
def speaking(name):
    """An entry of the zoo with the first tokens of SmolLM2's tokenizer, and its chat template."""
    model_type, config = zoo.ZOO[name]
    built = zoo.build(model_type, **config, vocab_size=TEXT_VOCAB, eos_token_id=END)
    source = open_checkpoint(SMOLLM2, weights=False).path
    whole = json.loads((source / "tokenizer.json").read_bytes())
    model = whole["model"]
    kept = model["vocab"] = {text: id_ for text, id_ in model["vocab"].items() if id_ < TEXT_VOCAB}
    model["merges"] = [m for m in model["merges"][:TEXT_VOCAB] if m.replace(" ", "") in kept]
    (built.folder / "tokenizer.json").write_text(json.dumps(whole))
    shutil.copyfile(source / "tokenizer_config.json", built.folder / "tokenizer_config.json")
    return built


def reference(model, prompt, **options):
    """transformers' outputs for one prompt, best first: new ids, and a beam's score."""
    ids, ends = torch.tensor([prompt]), options.get("eos_token_id") or ()
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        return_dict_in_generate=True,
        output_scores=True,
        pad_token_id=0,
        # A recurrent model's cache has not always followed its beams.
        **{"use_cache": "mamba" not in model.config.model_type, "do_sample": False, **options},
    )
    rows = result.sequences[:, len(prompt) :].tolist()
    if options.get("num_beams", 1) == 1:
        lengths = [next((n for n, id_ in enumerate(row, 1) if id_ in ends), None) for row in rows]
        return [(row[:length], None) for row, length in zip(rows, lengths, strict=True)]
    lengths = (result.beam_indices >= 0).sum(1).tolist()
    scores = result.sequences_scores.tolist()
    return [(row[:n], score) for row, n, score in zip(rows, lengths, scores, strict=True)]


def assert_same_outputs(result, expected, note=""):
    assert [out.token_ids for out in result.outputs] == [ids for ids, _ in expected], note
    for output, (_, score) in zip(result.outputs, expected, strict=True):
        # A negative length penalty multiplies scores, and so their rounding, by the length.
        assert score is None or abs(output.score - score) <= max(1e-4, 2e-6 * abs(score)), note


def assert_nothing_leaked(llm):
    """Once idle, each page and slot is either free or the prefix cache's, and counted rightly."""
    deadline = time.monotonic() + 20
    while engine_of(llm)._thread is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    stats, scheduler = llm.stats, engine_of(llm)._scheduler
    assert (stats.running, stats.waiting, stats.live_bytes, scheduler.paused) == (0, 0, 0, [])
    scheduler.cache.prefixes.clear()
    for pool in scheduler.store.pools:
        assert not pool.cached
        assert pool.free == pool.capacity


def memory_for(tiny_model, context, prompt, new, width, **arguments):
    """About the least memory= in which one request of this size is accepted."""
    from unpad.config import EngineConfig
    from unpad.frontend.planning import plan_engine
    from unpad.models import load_model

    model = load_model(open_checkpoint(tiny_model.folder))
    memory = zoo.tight_memory(tiny_model, context, **arguments)
    while True:
        settings = EngineConfig(
            kv_dtype="float32", threads=1, context=context, memory=memory, **arguments
        )
        planned = plan_engine(model, settings)
        wanted = planned.sizer.of(prompt, new - 1, width)
        if all(n <= most for n, most in zip(wanted, planned.budget.units, strict=True)):
            return memory
        memory += planned.budget.plan.cache // 8
