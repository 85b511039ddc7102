"""Finds a peer's best settings for a task once, and remembers them in the work folder."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from benchmarks.workload import Sampler, Setup
from benchmarks.workspace import Workspace, note, processor_name

CHOICES_FILE = "peer-settings.v1.json"
TRIAL_SAMPLES = 2
NOISE = 0.3
"""Settings this close to the best get another sample: one unlucky run must not hobble a peer."""


@contextmanager
def best_settings(
    key: str,
    candidates: Sequence[str],
    start: Callable[[str], AbstractContextManager[Callable[[], float]]],
    setup: Setup,
) -> Iterator[Sampler]:
    """Yield the sampler with the highest rate. `key` names the peer's build and the task."""
    key = f"{key}; {list(candidates)}; {processor_name()}; {setup.threads} threads"
    remembered = _read(setup.workspace).get(key, "")
    with ExitStack() as running:
        tried = [remembered] if remembered and remembered in candidates else candidates
        samplers = {settings: running.enter_context(start(settings)) for settings in tried}
        best = _fastest(samplers)
        if best != remembered:
            with setup.workspace.creating(setup.workspace.folder / CHOICES_FILE) as partial:
                partial.write_text(json.dumps(_read(setup.workspace) | {key: best}, indent=2))
        yield Sampler(samplers[best], best)


def _fastest(samplers: dict[str, Callable[[], float]]) -> str:
    rates = dict.fromkeys(samplers, 0.0)
    for _ in range(TRIAL_SAMPLES):
        if len(rates) == 1:
            break
        for settings in reversed(rates):
            rate = samplers[settings]()
            note(f"  trying {settings}: {rate:.1f}")
            rates[settings] = max(rates[settings], rate)
        floor = (1 - NOISE) * max(rates.values())
        rates = {settings: rate for settings, rate in reversed(rates.items()) if rate >= floor}
    return max(rates, key=rates.__getitem__)


def _read(workspace: Workspace) -> dict[str, str]:
    try:
        return dict(json.loads((workspace.folder / CHOICES_FILE).read_text()))
    except (FileNotFoundError, ValueError):
        return {}
