"""Results as a Markdown table and as JSON."""

from dataclasses import asdict
from statistics import median
from typing import Any

from benchmarks.measure import OURS, Result
from benchmarks.workload import Resource, Target

JSON_VERSION = 1
HEADER = ("Workload", "unpad", "Peer", "unpad / peer (range)", "Share of the limit", "Target")
LIMIT_UNITS: dict[Resource, str] = {
    "read": "GB/s",
    "int8": "GOP/s int8",
    "bf16": "GFLOP/s bf16",
    "f32": "GFLOP/s",
}


def table(results: list[Result]) -> str:
    rows = [HEADER, *(row for result in results for row in _rows(result))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def record(result: Result) -> dict[str, Any]:
    workload = result.workload
    return {
        "name": workload.name,
        "unit": workload.unit,
        "samples": result.samples,
        "settings": result.settings,
        "ratios": {peer: result.ratios(peer) for peer in workload.peers if workload.has_ratios},
        "demand": dict(result.demand),
        "limits": result.limits,
        "shares": result.shares(),
        "targets": [
            {**asdict(target), "achieved": result.achieved(target), "met": result.meets(target)}
            for target in workload.targets
        ],
    }


def _rows(result: Result) -> list[tuple[str, ...]]:
    workload = result.workload
    targets = "; ".join(_target(result, target) for target in workload.targets)
    first, *others = [_against(result, peer) for peer in workload.peers] or [("", "")]
    return [
        (workload.name, _value(result, OURS), *first, _share(result), targets),
        *(("", "", *cells, "", "") for cells in others),
    ]


def _value(result: Result, contender: str) -> str:
    digits = 4 if result.workload.timed else 5
    return f"{median(result.samples[contender]):.{digits}g} {result.workload.unit}".strip()


def _against(result: Result, peer: str) -> tuple[str, str]:
    settings = f" ({result.settings[peer]})" if result.settings[peer] else ""
    if not result.workload.has_ratios:
        return f"{_value(result, peer)} {peer}", ""
    ratios = result.ratios(peer)
    digits = 2 if result.workload.timed else 4
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{_value(result, peer)} {peer}{settings}", f"{median(ratios):.{digits}f}x{spread}"


def _share(result: Result) -> str:
    if not result.demand:
        return ""
    limits = (f"{median(v) / 1e9:.0f} {LIMIT_UNITS[name]}" for name, v in result.limits.items())
    return f"{median(result.shares()):.0%} of {', '.join(limits)}"


def _target(result: Result, target: Target) -> str:
    bound = {
        "ratio": f"{target.bound:g}x {target.peer or ''}".strip(),
        "share": f"{target.bound:.0%}",
        "value": f"{target.bound:g} {result.workload.unit}",
    }[target.measure]
    verdict = "met" if result.meets(target) else "MISSED"
    return f"{'<=' if target.at_most else '>='} {bound}: {verdict}"
