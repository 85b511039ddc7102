"""The graph as a tree of modules, one for each scope, with transformers' parameter names.

Each module uses its weights inside its own `forward`, as checkpointing and FSDP2 require.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unpad.graph import Graph, Weight, ops
from unpad.nn.registry import Kind, find_kernel
from unpad.training import fused  # noqa: F401 (registers kernels)
from unpad.training.batches import Batch
from unpad.training.kernels import TrainContext
from unpad.training.lora import Lora, adapter_names
from unpad.training.matmul import FrozenMatrix
from unpad.training.passes import Call, lower

Loader = Callable[[Weight], Tensor | FrozenMatrix]


@dataclass(frozen=True)
class _ScopeCalls:
    """One run of consecutive calls in a scope and its children. A scope may have several."""

    name: str  # of the scope, within its parent
    steps: tuple["Call | _ScopeCalls", ...]
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    dead: tuple[tuple[Hashable, ...], ...]  # for each step, the values that no later step reads
    block: bool  # one of the repeated layers


class Scope(nn.Module):
    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        super().__init__()
        self._kinds = kinds  # of kernels, the preferred first
        self._groups: list[_ScopeCalls] = []
        self._recompute = False
        self._lora_scale = 0.0
        self._frozen: dict[Weight, FrozenMatrix] = {}  # weights that are no parameters

    def tensor(self, weight: Weight) -> Tensor:
        tensor: Tensor = getattr(self, _leaf(weight))
        return tensor

    def adapter(self, weight: Weight) -> tuple[Tensor, Tensor, float] | None:
        if not self._lora_scale:
            return None
        down, up = (getattr(self, name) for name in adapter_names(_leaf(weight)))
        return down, up, self._lora_scale

    def forward(self, number: int, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Runs this scope's `number`th group of calls. Returns its outputs, then its losses."""
        if self._recompute and torch.is_grad_enabled():
            return tuple(checkpoint(self._run, number, batch, *inputs, use_reentrant=False))
        return self._run(number, batch, *inputs)

    def _run(self, number: int, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        group = self._groups[number]
        values = dict(zip(group.inputs, inputs, strict=True))
        losses: list[Tensor] = []
        layout = batch.tokens, batch.positions, batch.offsets
        lookups = self.adapter, self._frozen.get
        ctx = TrainContext(
            self.tensor, *layout, self.training, batch, *lookups, parents=batch.parents
        )
        for step, dead in zip(group.steps, group.dead, strict=True):
            arguments = [values[key] for key in step.inputs]
            if isinstance(step, Call):
                results = find_kernel(step.op, *self._kinds)(step.op, ctx, *arguments)
                results = results if isinstance(results, tuple) else (results,)
            else:
                child = getattr(self, step.name)
                number = next(index for index, own in enumerate(child._groups) if own is step)
                results = child(number, batch, *arguments)
            values.update(zip(step.outputs, results, strict=False))
            losses += results[len(step.outputs) :]
            for key in dead:
                del values[key]
        return *(values[key] for key in group.outputs), *losses


class Network(Scope):
    """Returns the loss summed over the batch's targets.

    A graph that ends with an MTP head returns two: the model's, and the head's. A scored batch
    gives each sequence's log-probability, and then the routers' loss.
    """

    def __init__(
        self,
        graph: Graph,
        load: Loader,
        *,
        lora: Lora | None = None,
        recompute: bool = False,
        legacy: bool = False,
    ) -> None:
        super().__init__(("train",) if legacy else ("fused", "train"))
        calls = lower(graph)
        for call in calls:
            find_kernel(call.op, *self._kinds)  # raises before any weight is read
        self._lora = lora
        self._has_mtp = any(isinstance(call.op, ops.StoreHidden) for call in calls)
        self.blocks: list[Scope] = []
        self.frozen: dict[Weight, FrozenMatrix] = {}
        self._shared: dict[Weight, nn.Parameter] = {}
        last_reads = {key: index for index, call in enumerate(calls) for key in call.inputs}
        self._build(self, _group_by_scope("", list(enumerate(calls)), 0, last_reads, False), load)
        self._shared.clear()  # FSDP cannot free parameters that are still referenced
        for block in self.blocks:
            block._recompute = recompute

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        outputs = self._run(0, batch)
        if batch.scored:
            *balance, scores = outputs
            return torch.cat([scores, sum(balance, scores.new_zeros(1))])
        losses = torch.stack(outputs)
        return torch.stack([losses[:-1].sum(), losses[-1]]) if self._has_mtp else losses.sum()

    def _build(self, scope: Scope, group: _ScopeCalls, load: Loader) -> None:
        scope._groups.append(group)
        if group.block and scope not in self.blocks:
            self.blocks.append(scope)
        for step in group.steps:
            if isinstance(step, _ScopeCalls):
                if step.name not in scope._modules:
                    scope.add_module(step.name, Scope(self._kinds))
                self._build(getattr(scope, step.name), step, load)
                continue
            for weight in step.op.find(Weight):
                self._add_weight(scope, weight, load)
            op, lora = step.op, self._lora
            if lora and isinstance(op, ops.Linear) and lora.adapts(op.weight):
                names = adapter_names(_leaf(op.weight))
                for name, tensor in zip(names, lora.initial(op.weight), strict=True):
                    scope.register_parameter(name, nn.Parameter(tensor))
                scope._lora_scale = lora.scale

    def _add_weight(self, scope: Scope, weight: Weight, load: Loader) -> None:
        if weight not in self._shared and weight not in self.frozen:
            if isinstance(values := load(weight), Tensor):
                fixed = weight.fixed or (self._lora and weight not in self._lora.new)
                self._shared[weight] = nn.Parameter(values, not fixed)
            else:
                self.frozen[weight] = values
        if weight in self.frozen:
            scope._frozen[weight] = self.frozen[weight]
        else:
            scope.register_parameter(_leaf(weight), self._shared[weight])


def _leaf(weight: Weight) -> str:
    return weight.name.rpartition(".")[2]


def _group_by_scope(
    name: str,
    calls: list[tuple[int, Call]],
    depth: int,
    last_reads: dict[Hashable, int],
    inside_block: bool,
) -> _ScopeCalls:
    def child_of(numbered: tuple[int, Call]) -> str:
        return "".join(numbered[1].scope.split(".")[depth : depth + 1])

    steps: list[Call | _ScopeCalls] = []
    for child, members in groupby(calls, child_of):
        if child:
            nested = inside_block or name.isdigit()
            steps.append(_group_by_scope(child, list(members), depth + 1, last_reads, nested))
        else:
            steps += (call for _, call in members)

    produced = dict.fromkeys(key for step in steps for key in step.outputs)
    readers = {key: index for index, step in enumerate(steps) for key in step.inputs}
    inputs = tuple(key for key in readers if key not in produced)
    outputs = tuple(key for key in produced if last_reads.get(key, 0) > calls[-1][0])
    dead = tuple(
        tuple({key for key in step.inputs if readers[key] == index and key not in outputs})
        for index, step in enumerate(steps)
    )
    return _ScopeCalls(
        name, tuple(steps), inputs, outputs, dead, name.isdigit() and not inside_block
    )
