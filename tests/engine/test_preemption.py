"""A preempted request recomputes only what it lost."""

from tests.support.decoding import assert_nothing_leaked
from tests.support.engines import engine_of
from tests.support.zoo import random_ids, tiny
from unpad.ragged import PAGE_TOKENS


def test_it_keeps_its_output_but_for_the_pages_that_were_taken():
    # Both grow to 8 pages in a pool of 14, so the newer gives up one of its seven.
    prompts, new = [random_ids(4, seed) for seed in range(2)], 8 * PAGE_TOKENS - 4
    with tiny("llama").llm(draft=None) as llm:
        expected = llm.generate(prompts, max_new_tokens=new, logprobs=True)
    with tiny("llama").llm(draft=None, context=8 * PAGE_TOKENS) as llm:
        engine_of(llm)._scheduler.store.pages[0].capacity = 14
        assert llm.generate(prompts, max_new_tokens=new, logprobs=True) == expected
        assert llm.stats.preemptions == 1
        assert llm.stats.tokens_computed - 2 * (8 * PAGE_TOKENS - 1) == PAGE_TOKENS
        assert_nothing_leaked(llm)
