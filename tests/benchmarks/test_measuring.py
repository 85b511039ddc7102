import json
from contextlib import contextmanager, nullcontext

import pytest

from benchmarks import report
from benchmarks.measure import measure
from benchmarks.tuning import best_settings
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import Workspace


@pytest.fixture
def setup(tmp_path):
    return Setup(Workspace(tmp_path), threads=2, pairs=3)


def scripted(name, values, log):
    @contextmanager
    def start(setup):
        log.append(f"load {name}")
        remaining = iter(values)
        yield Sampler(lambda: log.append(name) or next(remaining))

    return start


def test_contenders_load_once_and_take_turns_going_first(setup):
    log = []
    workload = Workload("w", "s", scripted("a", [1] * 3, log), {"b": scripted("b", [1] * 3, log)})
    measure(workload, setup)
    assert log == ["load a", "load b", "a", "b", "b", "a", "a", "b"]


def test_ratios_and_shares_compare_samples_of_the_same_pair(setup):
    peers = {"slow": scripted("", [1, 1, 1], []), "fast": scripted("", [10, 5, 40], [])}
    targets = (Target("ratio", 1.5), Target("ratio", 1.5, peer="slow"), Target("share", 0.5))
    ours = scripted("", [10, 20, 30], [])
    workload = Workload("w", "tok/s", ours, peers, targets, lambda workspace: {"read": 1e9})
    bandwidths = iter([20e9, 25e9, 100e9])
    result = measure(workload, setup, lambda resource, threads: next(bandwidths))

    # The ratio of the medians would be 2, and would meet the first target.
    assert [result.achieved(target) for target in targets] == pytest.approx([1, 20, 0.5])
    assert [t["met"] for t in json.loads(json.dumps(report.record(result)))["targets"]] == [
        False,
        True,
        True,
    ]
    assert "1.00x (0.75-4.00)" in report.table([result])
    assert "50% of 25 GB/s" in report.table([result])


def test_where_lower_is_better_the_best_peer_is_the_lowest(setup):
    peers = {"good": scripted("", [10], []), "bad": scripted("", [20], [])}
    ours = scripted("", [11], [])
    result = measure(Workload("w", "", ours, peers, lower_is_better=True, timed=False), setup)
    assert not result.meets(Target("ratio", 1.005, at_most=True))
    assert result.meets(Target("ratio", 1.2, at_most=True))


def test_a_peer_keeps_its_best_settings_despite_one_unlucky_run(setup):
    rates = {"on": iter([90, 110]), "off": iter([100, 100]), "poor": iter([50])}
    started = []

    def start(settings):
        started.append(settings)
        return nullcontext(lambda: next(rates[settings]))

    for _ in range(2):
        with best_settings("peer", list(rates), start, setup) as sampler:
            assert sampler.settings == "on"
    assert started == ["on", "off", "poor", "on"]
