"""Runs the float32 reference with the experts that the torch back end chose."""

from collections import defaultdict
from itertools import count

import torch

from tests.support import reference
from unpad.backends.torch import program
from unpad.graph import ops
from unpad.nn.registry import find_kernel
from unpad.ragged import RaggedBatch


class Routing:
    """Make it before the back end loads, and run one sequence at a time."""

    def __init__(self, model, monkeypatch):
        self._model, self._monkeypatch = model, monkeypatch
        self._chosen = defaultdict(dict)  # expert ids, by router and position
        # How far a chosen expert's score fell below an unchosen one's, over the scores' RMS.
        self.widest_gap = 0.0
        has_routers = any(isinstance(node.op, ops.Route) for node in model.graph.nodes)
        self.options = {"max_graphs": 0} if has_routers else {}  # recording reads on the host
        self._wrap_routers(program, self._recording)

    def logits(self, ids):
        weights = {w.name: torch.tensor(s.to_float32()) for w, s in self._model.weights.items()}
        self._wrap_routers(reference, self._following)
        return reference.run_reference(self._model.graph, weights, RaggedBatch.of([ids])).numpy()

    def _wrap_routers(self, module, wrapper):
        routers = count()

        def find(op, *kinds):
            found = find_kernel(op, *kinds)
            return wrapper(found, self._chosen[next(routers)]) if type(op) is ops.Route else found

        self._monkeypatch.setattr(module, "find_kernel", find)

    def _recording(self, route, chosen):
        def record(op, ctx, scores):
            routes = route(op, ctx, scores)
            chosen.update(
                zip(ctx.positions.tolist(), routes[:, : op.active].long().cpu(), strict=True)
            )
            return routes

        return record

    def _following(self, route, chosen):
        def follow(op, ctx, scores):
            ids = route(op, ctx, scores)[:, : op.active].long()
            ids = torch.stack([chosen.get(position, own) for position, own in enumerate(ids)])
            gaps = _gaps(op, ctx, scores, ids) / scores.square().mean(1).sqrt()
            self.widest_gap = max(self.widest_gap, gaps.max().item())
            sigmoid = op.function == "sigmoid"
            gates = (scores.sigmoid() if sigmoid else scores.softmax(1)).gather(1, ids)
            gates = op.factor * (gates / gates.sum(1, keepdim=True) if op.normalise else gates)
            gates = gates * ctx.weight(op.scale)[ids] if op.scale else gates
            return torch.cat([ids.float(), gates], 1)

        return follow


def _gaps(op, ctx, scores, ids):
    """For each row, how far the scores must move for these experts, and their groups, to win."""
    if op.function == "sigmoid":  # whose slope is at most 1 / 4
        scores = 4 * (scores.sigmoid() + (ctx.weight(op.bias) if op.bias else 0))
    groups, used = scores.unflatten(1, (op.groups, -1)), ids // (scores.shape[1] // op.groups)
    means = groups.topk(2).values.mean(2)
    group_gaps = means.topk(op.active_groups).values[:, -1] - means.gather(1, used).amin(1)
    unused = torch.ones_like(means).scatter(1, used, 0).bool()
    rivals = (
        groups.masked_fill(unused[..., None], -torch.inf).flatten(1).scatter(1, ids, -torch.inf)
    )
    return torch.maximum(rivals.amax(1) - scores.gather(1, ids).amin(1), group_gaps)
