"""Loads several models under one memory budget, which is divided before any weight is read."""

import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial

from unpad.checkpoint import Checkpoint, Opener
from unpad.config import EngineConfig, Source
from unpad.errors import MemoryBudgetError, UnpadError
from unpad.frontend.adapters import open_model
from unpad.frontend.client import Client
from unpad.frontend.cores import SharedCores
from unpad.frontend.draft_models import load_with_mtp
from unpad.frontend.fallback import with_cpu_fallback
from unpad.frontend.planning import EnginePlan, plan_checkpoint
from unpad.frontend.preflight import download_checked
from unpad.models.preview import muted_log, previews
from unpad.ragged import PAGE_TOKENS
from unpad.sizes import show_bytes
from unpad.state.budget import memory_limit

# Options that would change an embedder's vectors or a transcript, and those that fit one model.
_OF_LANGUAGE_MODELS = ("quant", "context", "image_tokens")
_OF_THE_FIRST = (
    "draft",
    "tokenizer",
    "chat_template",
    "tensor_parallel",
    "mmproj",
    "adapters",
    "adapter",
)
_UNLIMITED = 1 << 50
_BEAMS = 5  # Whisper's default. With less cache, an encoder-decoder would cut its output short
_TYPICAL_TOKENS = 8192


@dataclass(frozen=True)
class Need:
    """A model's memory, in bytes."""

    least: int  # to run at all
    full: int  # for its whole context, and for pictures if it takes them
    typical: int  # the cache of one long request, which weighs its part of the spare memory


@dataclass
class _Member:
    source: Source
    checkpoint: Checkpoint
    config: EngineConfig
    opened: EngineConfig  # has an adapter on if the source is one; the checkpoint is its base

    def plan(self, opener: Opener, config: EngineConfig) -> EnginePlan:
        if adapter := self.opened.adapter:
            config = replace(config, adapter=adapter, quant=config.quant or self.opened.quant)
        return plan_checkpoint(self.checkpoint, config, self.checkpoint.name, opener)[1]


def load_together(sources: Sequence[Source], config: EngineConfig) -> list[Client]:
    if len(sources) == 1:
        download_checked(sources[0], config)
        return [Client(sources[0], config)]
    return with_cpu_fallback(partial(_load_on_one_budget, sources), config)


def _load_on_one_budget(sources: Sequence[Source], config: EngineConfig) -> list[Client]:
    configs = plan_together(sources, config)
    for source, own in zip(sources, configs, strict=True):
        with _naming(source):
            download_checked(source, own)
    cores, clients = SharedCores(), []
    with ExitStack() as loaded:
        for source, own in zip(sources, configs, strict=True):
            with _naming(source):
                clients.append(Client(source, own, cores=cores))
            loaded.callback(clients[-1].close)
        loaded.pop_all()
    return clients


def plan_together(sources: Sequence[Source], config: EngineConfig) -> list[EngineConfig]:
    """Each model's own options, with its share of the memory. Only headers are read."""
    with muted_log(), previews() as opener:
        members = _with_own_options(sources, config, opener)
        by_device: dict[bool, list[tuple[_Member, EnginePlan]]] = {}
        for member in members:
            # Drafting and longer steps that nobody asked for take only memory that is left over.
            own = replace(member.config, step_tokens=int(member.config.step_tokens))
            own = replace(own, memory=_UNLIMITED, draft=None if own.draft == "auto" else own.draft)
            with _naming(member.source):
                plan = member.plan(opener, own)
            by_device.setdefault(plan.backend.footprint.on_device, []).append((member, plan))
        for group in by_device.values():
            _give_shares(group, config.memory, opener)
    return [member.config for member in members]


def divide(limit: int, needs: Sequence[Need]) -> list[int]:
    """First the least of each, then whole contexts by equal parts, then the rest by `typical`.

    If the least is too much, the largest model gets what the others leave, or else nothing.
    """
    shares, order = [need.least for need in needs], range(len(needs))
    if (left := limit - sum(shares)) < 0:
        largest = max(order, key=shares.__getitem__)
        shares = [need.full for need in needs]
        shares[largest] = max(shares[largest] + limit - sum(shares), 0)
        return shares
    for done, index in enumerate(sorted(order, key=lambda it: needs[it].full - shares[it])):
        part = min(needs[index].full - shares[index], left // (len(needs) - done))
        shares[index], left = shares[index] + part, left - part
    total = max(sum(need.typical for need in needs), 1)
    return [shares[index] + left * needs[index].typical // total for index in order]


def _with_own_options(
    sources: Sequence[Source], config: EngineConfig, opener: Opener
) -> list[_Member]:
    """A language model is a decoder that generates and does not embed. If there is none, the first
    model takes the options of one."""

    def without(*names: str) -> EngineConfig:
        kept = {"draft"} if config.draft is None else set()
        dropped = (it for it in fields(config) if it.name in set(names) - kept)
        return replace(config, **{it.name: it.default for it in dropped})  # type: ignore[arg-type]

    # A float32 cache also picks the instruction set, which belongs to the shared threads.
    lossy_cache = ["kv_dtype"] * (config.kv_dtype == "q8_0")
    plain = without(*_OF_THE_FIRST, *_OF_LANGUAGE_MODELS, *lossy_cache)
    members, language_models = [], []
    for source in sources:
        with _naming(source):
            checkpoint, own = open_model(source, plain, opener)
            model = load_with_mtp(plain, checkpoint)
        members.append(_Member(source, checkpoint, plain, own))
        if "score" in model.calls and not model.pooling:
            language_models.append(members[-1])
    for index, member in enumerate(language_models or members[:1]):
        member.config = without(*_OF_THE_FIRST) if index else config
    return members


def _give_shares(
    group: Sequence[tuple[_Member, EnginePlan]], memory: int | None, opener: Opener
) -> None:
    """Sets the memory of models on one device, and checks that each can be planned with it."""
    members = [member for member, _ in group]
    needs = [_need(plan, member.config) for member, plan in group]
    footprint = group[0][1].backend.footprint
    if memory is None and footprint.available == _UNLIMITED:  # torch measures only without it
        with _naming(members[0].source):
            footprint = members[0].plan(opener, members[0].config).backend.footprint
    limit = memory_limit(footprint, memory)
    for member, share in zip(members, divide(limit, needs), strict=True):
        if not share:
            raise _too_large(members, needs, limit, memory)
        if memory is None:  # so that a model is as sparing with its share as with the machine
            free = math.ceil((share + 1) * footprint.available / limit)
            member.config = replace(member.config, free_memory=free)
        else:
            member.config = replace(member.config, memory=share)
        try:  # a mixture of experts can do with less than its least
            with _naming(member.source):
                member.plan(opener, member.config)
        except MemoryBudgetError:
            raise _too_large(members, needs, limit, memory) from None


def _need(plan: EnginePlan, config: EngineConfig) -> Need:
    sizer, whole = plan.joint_sizer, plan.budget.plan
    fixed, context = whole.total - whole.cache - whole.vision, whole.context
    if sizer.footprint.encoder:
        # Up to half of what exceeds one sequence goes to further sources.
        cache = sizer.source_bytes + (2 * _BEAMS - 1) * sizer.bytes(sizer.of(context))
        return Need(fixed + cache, fixed + cache, cache)
    lengths = config.context or min(context, PAGE_TOKENS), context, min(context, _TYPICAL_TOKENS)
    least, full, typical = (sizer.bytes(sizer.of(tokens)) for tokens in lengths)
    return Need(fixed + least, fixed + full + whole.vision, typical)


def _too_large(
    members: Sequence[_Member], needs: Sequence[Need], limit: int, memory: int | None
) -> MemoryBudgetError:
    shares = ", ".join(
        f"{os.fspath(member.source)} {show_bytes(need.least)}"
        for member, need in zip(members, needs, strict=True)
    )
    least, full = sum(need.least for need in needs), sum(need.full for need in needs)
    contexts = f", and {show_bytes(full)} for their whole contexts" if full > least else ""
    return MemoryBudgetError(
        f"the models need at least {show_bytes(least)} together ({shares}){contexts}, but "
        f"{'free memory' if memory is None else 'memory='} allows {show_bytes(limit)}; leave one "
        "out, or shrink a language model with quant= or context="
    )


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Says which model this thread's errors and warnings are about."""
    name, thread, logger = os.fspath(source), threading.get_ident(), logging.getLogger("unpad")

    def named(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread and name not in record.getMessage():
            record.msg, record.args = f"{name}: {record.getMessage()}", None
        return True

    logger.addFilter(named)
    try:
        yield
    except UnpadError as error:
        if name not in str(error):
            error.args = (f"{name}: {error}",)
        raise
    finally:
        logger.removeFilter(named)
