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
            gaps = scores.scatter(1, ids, -torch.inf).amax(1) - scores.gather(1, ids).amin(1)
            gaps = gaps / scores.square().mean(1).sqrt()
            self.widest_gap = max(self.widest_gap, gaps.max().item())
            gates = scores.softmax(1).gather(1, ids)
            gates = gates / gates.sum(1, keepdim=True) if op.normalise else gates
            gates = gates * ctx.weight(op.scale)[ids] if op.scale else gates
            return torch.cat([ids.float(), gates], 1)

        return follow
