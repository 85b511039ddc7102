"""Lays out all experts' weights as one matrix each for gate, up and down."""

from dataclasses import replace

from unpad.backends.cpu.matrices import PANEL
from unpad.graph import Weight
from unpad.models.weights import Order, WeightSource


def in_whole_panels(
    gate_up: WeightSource, down: WeightSource
) -> tuple[WeightSource, WeightSource, WeightSource]:
    """The gate, up and down rows of all experts, padded so that each expert starts a panel."""
    _, width, hidden = down.weight.shape
    return (
        _each_experts_rows(gate_up, "gate", 0, hidden, PANEL // 2),
        _each_experts_rows(gate_up, "up", hidden, hidden, PANEL // 2),
        _each_experts_rows(down, "down", 0, width, PANEL),
    )


def _each_experts_rows(
    source: WeightSource, name: str, first: int, count: int, multiple: int
) -> WeightSource:
    experts, rows, columns = source.weight.shape
    padded = -(-count // multiple) * multiple

    def stored_rows(wanted: Order) -> Order:
        # The padding repeats the expert's first rows. Its outputs are dropped.
        return wanted // padded * rows + first + wanted % padded % count

    weight = Weight(f"{source.weight.name}.{name}", (experts * padded, columns))
    return replace(source.with_rows_at(stored_rows), weight=weight)
