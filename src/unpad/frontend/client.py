"""The one way into the engine, for LLM, the server, batch jobs and the transformers bridge."""

import copy
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from unpad.cancellation import cancellable, raise_if_cancelled
from unpad.checkpoint import Checkpoint, Opener, open_checkpoint
from unpad.checkpoint.defaults import unapplied_defaults
from unpad.config import EngineConfig, Source
from unpad.decoding.decoder_rules import DecoderRules, take_rules
from unpad.engine import Engine, Stats
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.frontend.adapters import AdapterNames, open_model
from unpad.frontend.capacity import Capacity
from unpad.frontend.constraints import Constraints
from unpad.frontend.cores import SharedCores
from unpad.frontend.events import FORK_CHECK_SECONDS
from unpad.frontend.fallback import with_cpu_fallback
from unpad.frontend.handle import Handle, for_prompt
from unpad.frontend.planning import EnginePlan, plan_checkpoint, start_engine
from unpad.frontend.prompts import InputProcessor
from unpad.frontend.request import Request, Task
from unpad.models import Model
from unpad.text import Tokenizer, load_tokenizer

T = TypeVar("T")
logger = logging.getLogger("unpad")


class Client:
    """A loaded model. Any thread may use it."""

    adapters: AdapterNames
    _engine: Engine
    close: Callable[[], object]
    _owner: "Client | None" = None  # of a copy: the engine closes when the first one is collected

    def __init__(
        self,
        source: Source,
        config: EngineConfig,
        preview: Opener | None = None,
        cores: SharedCores | None = None,
    ) -> None:
        """With `preview` to open checkpoints, no weight is read: requests can only be prepared.

        Models that share `cores` share a budget too, so whoever loads them chooses their device.
        """
        with ThreadPoolExecutor(1, "unpad-tokenizer") as pool:
            start = partial(self._start, source, preview, cores, pool)
            started = start(config) if cores else with_cpu_fallback(start, config)
            checkpoint, config, model, plan, loading = started
            tokenizer = loading.result()
        self._adapter = self.adapters.default
        self.plan = plan.budget.plan
        self.description = plan.backend.description
        if self.plan.context > model.context:
            logger.warning(
                f"The context of {self.plan.context:,} tokens is longer than the "
                f"{model.context:,} that the model was made for."
            )
        self.generation_defaults = _generation_defaults(checkpoint, tokenizer, model.vocab_size)
        self.calls, self._name = model.calls, checkpoint.name
        self.decoder_rules: DecoderRules | None = None
        if "encoder" in model.graphs:
            self.decoder_rules, self.generation_defaults = take_rules(
                self.generation_defaults, model.config, model.vocab_size
            )
        unapplied = unapplied_defaults(self.generation_defaults, self.plan.context)
        if unapplied and "generate" in self.calls:
            logger.warning(
                f"The checkpoint's generation defaults set {', '.join(unapplied)}, which unpad's "
                "own decoding does not apply, so the output may differ from transformers'."
            )
        footprint = plan.backend.footprint
        self.inputs = InputProcessor(
            tokenizer,
            model.vocab_size,
            footprint.encoder.longest if footprint.encoder else self.plan.context,
            self.generation_defaults["bos_token_id"],
            # Only state that cannot rewind needs snapshots at the ends of turns.
            finds_turn_ends=config.prefix_cache and any((footprint.slot_bytes, *footprint.windows)),
            closes_chats=footprint.encoder is not None,
            vision=model.vision,
            vision_fault=model.vision_fault,
        )
        self.constraints = Constraints(self.inputs)
        self.capacity = Capacity(plan.sizer, plan.budget, plan.vision_refusal)
        self.vision = model.vision
        self.pooling = pooling = model.pooling
        # A longer context than the checkpoint's own maximum raises it.
        longest = config.context or (pooling and pooling.max_tokens) or self.plan.context
        self.max_pooled_tokens = min(longest, self.plan.context)
        for layer in pooling.dense_layers if pooling and not preview else ():
            _ = layer.values  # now, while the checkpoint is sure to be whole
        inputs = model.graphs[model.encoder].inputs if model.encoder else {}
        self.segments = inputs["segments"].width if "segments" in inputs else 0  # token types
        # Whisper's, as frames and mel bins.
        self.audio_window = model.source_rows and (
            2 * model.source_rows,
            inputs["frames"].width // 5,
        )

    def _start(
        self,
        source: Source,
        preview: Opener | None,
        cores: SharedCores | None,
        pool: ThreadPoolExecutor,
        config: EngineConfig,
    ) -> tuple[Checkpoint, EngineConfig, Model, EnginePlan, Future[Tokenizer | None]]:
        """Plans the model and starts its engine, while the tokenizer loads in `pool`."""
        opener = preview or open_checkpoint
        checkpoint, config = open_model(source, config, opener)
        model, plan = plan_checkpoint(checkpoint, config, checkpoint.name, opener)
        self.adapters = AdapterNames(model.adapters, hashed=not preview)
        text_source = checkpoint
        if config.tokenizer is not None:
            text_source = opener(config.tokenizer, weights=False)
        loading = pool.submit(_tokenizer_of, text_source, config)
        if preview:
            plan.backend.check_device()
        else:
            if plan.vision:  # its tower gives way to the language model as other models do
                cores = cores or SharedCores()
            turn = cores and cores.join(plan.backend)
            self._engine = start_engine(model, plan, config)
            self.close = weakref.finalize(self, self._engine.close)
            self.adapters.check_unchanged()
            if turn:
                self._engine.take_turns(turn)
        return checkpoint, config, model, plan, loading

    def using(self, adapter: object) -> "Client":
        """The same model, for requests with the adapter of this name. None changes nothing."""
        if adapter is None:
            return self
        view = copy.copy(self)
        view._adapter, view._owner = self.adapters[adapter], self
        return view

    def adapted(self, request: Request[T]) -> Request[T]:
        """Gives a request this client's adapter. `prepare` does that itself."""
        if not (request.spec and (chosen := self._adapter)):
            return request
        spec = replace(request.spec, adapter=chosen.index, namespace=chosen.digest)
        return replace(request, spec=spec)

    def require(self, call: str) -> None:
        """Raises unless the model supports this method of LLM."""
        if call not in self.calls:
            *others, last = self.calls
            has = f"{', '.join(others)} and {last}" if others else f"only {last}"
            raise UnsupportedError(f"{self._name} does not support {call}; it has {has}")

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def failure(self) -> str | None:
        """Why no request can run, if that is so."""
        return self._engine.failure

    @property
    def repeated_error(self) -> str | None:
        """Why the latest steps have failed, if several in a row have."""
        return self._engine.repeated_error

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Preparing can take seconds, which would block the event loop. Cancelling stops it."""
        import asyncio

        self._engine.require_same_process()  # a child has none of the executor's threads
        with cancellable(work) as run:
            result = asyncio.ensure_future(asyncio.to_thread(run))
            try:
                while not (await asyncio.wait([result], timeout=FORK_CHECK_SECONDS))[0]:
                    self._engine.require_same_process()
                return result.result()
            finally:
                result.cancel()

    def prepare(self, prompt: Any, task: Task[T]) -> Request[T]:
        """Tokenizes and checks text, token ids or a Chat. A long prompt can take seconds."""
        request = task.request(self.inputs.tokenize(prompt))
        if self.vision and request.spec and request.spec.images:
            self.vision.fetch()  # here, since a download on the engine's thread would stop everyone
        return self.adapted(request)

    def prepare_all(self, prompts: Sequence[Any], task: Task[T]) -> list[Request[T]]:
        requests: list[Request[T]] = []
        for index, prompt in enumerate(prompts):
            raise_if_cancelled()
            try:
                requests.append(self.prepare(prompt, task))
            except UnpadError as error:
                raise for_prompt(error, index, len(prompts)) from None
        return requests

    def submit(self, requests: Sequence[Request[T]] = ()) -> Handle[T]:
        """For a `with` statement: entering starts the requests, and leaving cancels the rest."""
        return Handle(self._engine, requests, owner=self)

    def run(self, requests: Sequence[Request[T]]) -> list[T]:
        with self.submit(requests) as handle:
            return handle.results()


def _tokenizer_of(source: Checkpoint, config: EngineConfig) -> Tokenizer | None:
    tokenizer = load_tokenizer(source, config.chat_template)
    if config.tokenizer is not None and tokenizer is None:
        raise CheckpointError(f"{source.name} has no tokenizer")
    return tokenizer


def _generation_defaults(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int
) -> Mapping[str, Any]:
    def in_vocabulary(token: object) -> bool:  # small test configs have ids that are not
        return isinstance(token, int) and 0 <= token < vocab_size

    defaults = checkpoint.generation_defaults
    eos = [*defaults.get("eos_token_id", ()), tokenizer and tokenizer.eos_token_id]
    bos = tokenizer.bos_token_id if tokenizer else None
    bos = defaults.get("bos_token_id") if bos is None else bos
    return {
        **defaults,
        "eos_token_id": list(filter(in_vocabulary, eos)),
        "bos_token_id": bos if in_vocabulary(bos) else None,
    }
