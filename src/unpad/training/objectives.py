"""What a step minimises: the cross-entropy of its targets, or DPO's loss on its pairs."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from unpad.graph import Graph, Node, ops
from unpad.training.corpus import Corpus


class Objective(Protocol):
    weights: dict[str, float]  # each metric's in the gradient, in the order of `sums`

    def count(self, corpus: Corpus, step: list[int]) -> int:
        """The number that a step's sums are divided by."""

    def sums(self, output: Tensor, corpus: Corpus, part: list[int], step: list[int]) -> Tensor:
        """The metrics, from the network's output for a part of a step."""


class CrossEntropy:
    def __init__(self, mtp_weight: float | None) -> None:
        self.weights = {"loss": 1.0} | ({} if mtp_weight is None else {"mtp_loss": mtp_weight})

    def count(self, corpus: Corpus, step: list[int]) -> int:
        return int(corpus.targets[step].sum())

    def sums(self, output: Tensor, corpus: Corpus, part: list[int], step: list[int]) -> Tensor:
        return output


class Preference:
    """Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss."""

    def __init__(self, beta: float) -> None:
        self.weights = {"loss": 1.0, "reward_accuracy": 0.0, "reward_margin": 0.0}
        self._beta = beta

    def count(self, corpus: Corpus, step: list[int]) -> int:
        return len(step) // 2

    def sums(self, output: Tensor, corpus: Corpus, part: list[int], step: list[int]) -> Tensor:
        """`output` has each answer's log-probability, and then the routers' balancing loss."""
        reference = torch.from_numpy(corpus.reference[part]).to(output.device)
        chosen, rejected = (output[:-1] - reference).view(-1, 2).T
        margins = self._beta * (chosen - rejected)
        # The routers' loss is a mean over targets, and the rest over pairs.
        balance = output[-1] * (self.count(corpus, step) / int(corpus.targets[step].sum()))
        loss = balance - functional.logsigmoid(margins).sum()
        return torch.stack([loss, (margins > 0).sum(), margins.sum()]).float()


def without_dropout(graph: Graph) -> Graph:
    """For DPO, where dropout would move the model from its reference at random."""

    def changed(node: Node) -> Node:
        if isinstance(node.op, ops.Dropout):
            return replace(node, op=replace(node.op, rate=0.0))
        if isinstance(node.op, ops.Attend):
            return replace(node, op=replace(node.op, dropout=0.0))
        return node

    return Graph(tuple(map(changed, graph.nodes)))
