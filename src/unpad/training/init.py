"""Weights for training from scratch, drawn as transformers draws them."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from unpad.graph import Graph, Node, Value, Weight, ops
from unpad.models.config import Config

Fill = Callable[[Tensor, torch.Generator], object]

_MAMBAS = ("mamba", "mamba2")


def generator_for(seed: int, name: str) -> torch.Generator:
    """Each name has its own random stream, so weights may be drawn in any order."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def initial_weights(
    graph: Graph, settings: Mapping[str, Any], seed: int
) -> Callable[[Weight], Tensor]:
    config, producers = Config(settings), graph.producers()
    mamba = config.get("model_type") in _MAMBAS
    std = config.number("initializer_range", 0.1 if mamba else 0.02)
    fills = {
        weight: _normal(std) if len(weight.shape) > 1 else _constant(0)
        for weight in graph.find(Weight)
    }
    for node in graph.nodes:
        fills.update({weight: _constant(value) for weight, value in node.op.init().items()})
        fills.update(_recurrent(node, producers, config))
    fills.update(_residual(graph, config, std))
    fills.update(dict.fromkeys(_random_vectors(graph, producers), _normal(std)))

    def draw(weight: Weight) -> Tensor:
        tensor = torch.empty(weight.shape)
        fills[weight](tensor, generator_for(seed, weight.name))
        return tensor

    return draw


def _random_vectors(graph: Graph, producers: Mapping[Value, Node]) -> Iterator[Weight]:
    """Attention's sinks, and the biases of routers' projections."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Attend) and node.op.sinks:
            yield node.op.sinks
        elif isinstance(node.op, ops.Route):
            router = producers[node.inputs[0]].op
            if isinstance(router, ops.Linear) and router.bias:
                yield router.bias


def _recurrent(
    node: Node, producers: Mapping[Value, Node], c: Config
) -> Iterator[tuple[Weight, Fill]]:
    """The recurrent ops' weights, whose distributions depend on the family and its config."""
    mamba = c.get("model_type") in _MAMBAS
    match op := node.op:
        case ops.GatedDeltaRule():
            yield from ((op.a_log, _log_of_uniform), (op.dt_bias, _constant(1)))
        case ops.CausalConv() if mamba:
            yield op.weight, _uniform(op.weight.shape[-1] ** -0.5)
        case ops.Mamba2Scan():
            yield from ((op.a_log, _log_ramp), (op.skip, _constant(1)))
            drawn = mamba or c.get("model_type") == "nemotron_h"
            yield op.dt_bias, _dt_bias(c) if drawn else _constant(1)
        case ops.SelectiveScan():
            yield from ((op.a_log, _log_ramp), (op.skip, _constant(1)))
            projection = producers[node.inputs[1]].op
            if isinstance(projection, ops.Linear) and projection.bias:
                bound = projection.weight.inputs**-0.5 * c.number("time_step_scale", 1.0)
                constant = c.get("time_step_init_scheme") == "constant"
                yield projection.weight, _constant(bound) if constant else _uniform(bound)
                yield projection.bias, _dt_bias(c)


def _residual(graph: Graph, c: Config, std: float) -> dict[Weight, Fill]:
    """GPT-2 and Mamba scale down the projections that write to the residual stream."""
    producers = graph.producers()
    weights = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Add):
            source = producers[node.inputs[1]]
            if isinstance(source.op, ops.Dropout):
                source = producers[source.inputs[0]]
            if isinstance(source.op, ops.Linear):
                weights.append(source.op.weight)
    if c.get("model_type") == "gpt2":
        return dict.fromkeys(weights, _normal(std / math.sqrt(len(weights))))
    if c.get("model_type") in _MAMBAS:
        depth = len(weights) if c.flag("rescale_prenorm_residual", False) else 1
        return {weight: _uniform((weight.inputs * depth) ** -0.5) for weight in weights}
    return {}


def _constant(value: float) -> Fill:
    return lambda tensor, generator: tensor.fill_(value)


def _normal(std: float) -> Fill:
    return lambda tensor, generator: tensor.normal_(0, std, generator=generator)


def _uniform(bound: float) -> Fill:
    return lambda tensor, generator: tensor.uniform_(-bound, bound, generator=generator)


def _log_ramp(tensor: Tensor, generator: torch.Generator) -> None:
    tensor.copy_(torch.arange(1, tensor.shape[-1] + 1).log())


def _log_of_uniform(tensor: Tensor, generator: torch.Generator) -> None:
    tensor.uniform_(0.01, 16, generator=generator).log_()


def _dt_bias(c: Config) -> Fill:
    """Biases whose softplus is log-uniform between the config's least and greatest time step."""
    low, high = sorted((c.number("time_step_min", 0.001), c.number("time_step_max", 0.1)))
    floor = c.number("time_step_floor", 1e-4, zero=True)

    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        tensor.uniform_(math.log(low), math.log(high), generator=generator)
        tensor.exp_().clamp_(min=floor).expm1_().log_()

    return fill
