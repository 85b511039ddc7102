"""Scores every label exactly by walking their trie, so that shared prefixes run once."""

from collections.abc import Sequence

import numpy as np

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.choice_trie import ChoiceTrie
from unpad.decoding.policy import Extension


class LabelScoring:
    def __init__(self, trie: ChoiceTrie) -> None:
        self._frontier = [(trie.root, 0.0)]
        self._logprobs: dict[str, float] = {}

    def params(self, sequence: int) -> SampleParams:
        allowed = self._frontier[sequence][0].allowed()
        return SampleParams(normalise=True, allowed=allowed, candidates=len(allowed))

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        frontier, extensions = [], []
        for parent, sample in enumerate(samples):
            node, so_far = self._frontier[parent]
            assert sample.candidates
            ids, scores = sample.candidates.ids.tolist(), sample.candidates.scores.tolist()
            for token, score in zip(ids, scores, strict=True):
                child = node.after(token)
                if child.text is None:
                    frontier.append((child, so_far + score))
                    extensions.append(Extension(parent, token))
                else:  # with several EOS tokens, a label ends in several ways
                    earlier = self._logprobs.get(child.text, -np.inf)
                    self._logprobs[child.text] = float(np.logaddexp(earlier, so_far + score))
        self._frontier = frontier
        return extensions

    def probabilities(self, labels: Sequence[str]) -> dict[str, float]:
        total = np.logaddexp.reduce(list(self._logprobs.values()))
        return {label: float(np.exp(self._logprobs[label] - total)) for label in labels}
