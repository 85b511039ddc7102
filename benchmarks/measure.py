"""Alternates a workload's contenders, so that a noisy machine treats them alike."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from benchmarks.workload import Demand, Resource, Setup, Target, Workload
from benchmarks.workspace import note

OURS = "unpad"


@dataclass(frozen=True)
class Result:
    workload: Workload
    samples: dict[str, list[float]]
    """By contender, one for each pair."""
    settings: dict[str, str]
    demand: Demand
    limits: dict[Resource, list[float]]
    """The machine's bytes or operations per second, measured beside each of our samples."""
    beside: tuple["Result", ...] = ()

    def ratios(self, peer: str) -> list[float]:
        return [a / b for a, b in zip(self.samples[OURS], self.samples[peer], strict=True)]

    def shares(self) -> list[float]:
        """The roofline time, from measured bandwidth and peak compute, over unpad's time."""
        return [
            rate * sum(amount / self.limits[name][pair] for name, amount in self.demand.items())
            for pair, rate in enumerate(self.samples[OURS] if self.demand else [])
        ]

    def achieved(self, target: Target) -> float:
        if target.measure == "value":
            return median(self.samples[OURS])
        if target.measure == "share":
            return median(self.shares())
        peers = [target.peer] if target.peer else self.workload.peers
        against_best = max if self.workload.lower_is_better else min
        return against_best(median(self.ratios(peer)) for peer in peers)

    def meets(self, target: Target) -> bool:
        achieved = self.achieved(target)
        return achieved <= target.bound if target.at_most else achieved >= target.bound


def machine_limit(resource: Resource, threads: int) -> float:
    from unpad import _native

    if resource == "read":
        return float(_native.read_bandwidth(threads))
    return float(_native.multiply_rate(threads, resource))


def measure(
    workload: Workload, setup: Setup, limit: Callable[[Resource, int], float] = machine_limit
) -> Result:
    demand = workload.demand(setup.workspace) if workload.demand else {}
    contenders = {OURS: workload.ours, **workload.peers}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    limits: dict[Resource, list[float]] = {resource: [] for resource in demand}
    with ExitStack() as running:
        samplers = {name: running.enter_context(start(setup)) for name, start in contenders.items()}
        order = list(samplers)
        for pair in range(setup.pairs if workload.timed else 1):
            for name in order:
                samples[name].append(samplers[name].sample())
                if name == OURS:
                    for resource, rates in limits.items():
                        rates.append(limit(resource, setup.threads))
            order.reverse()  # nobody always goes first
            note(f"  {pair + 1}: " + ", ".join(f"{k} {v[-1]:.5g}" for k, v in samples.items()))
    settings = {name: sampler.settings for name, sampler in samplers.items()}
    beside = []
    for other in workload.beside:
        seen = {name: samplers[name].beside[other.name] for name in (OURS, *other.peers)}
        beside.append(Result(other, seen, settings, {}, {}))
    return Result(workload, samples, settings, demand, limits, tuple(beside))
