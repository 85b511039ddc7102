"""The public class."""

import logging
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Self, TypeVar

from unpad.checkpoint import Checkpoint, open_checkpoint
from unpad.config import EngineConfig
from unpad.decoding.results import Piece, Result
from unpad.engine import Engine, Stats
from unpad.errors import CheckpointError, OptionError, PromptError, UnpadError
from unpad.frontend import handle
from unpad.frontend.client import Job, JobMaker
from unpad.frontend.draft_models import load_draft_model, load_with_head
from unpad.frontend.planning import plan_engine, start_engine
from unpad.frontend.prompts import ChatSettings, Conversation, InputProcessor, Prompt, as_list
from unpad.options import options_of
from unpad.state.budget import Plan
from unpad.text import Tokenizer, load_tokenizer

T = TypeVar("T")

logger = logging.getLogger("unpad")


class LLM:
    """A loaded model. Calls from any number of threads and tasks share its steps.

    Each call takes one prompt and returns one answer, or takes a list and returns a list.
    docs/python.md describes the arguments and the generation options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quant: str | None = None,
        kv_dtype: str = "float16",
        device: str = "auto",
        backend: str = "auto",
        dtype: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        memory: int | str | None = None,
        step_tokens: int = 512,
        prefix_cache: bool = True,
        draft: str | os.PathLike[str] | None = "auto",
        tensor_parallel: int = 1,
        bucket_size: int = 128,
        max_graphs: int = 64,
        warm_up: bool = False,
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        random_weights: bool = False,
        **unknown: object,
    ) -> None:
        if unknown:
            raise OptionError(f"{min(unknown)} is not an argument of LLM")
        arguments = locals()
        settings = EngineConfig(**{name: arguments[name] for name in options_of(EngineConfig)})
        checkpoint = open_checkpoint(model, weights=not random_weights)
        loaded = load_with_head(settings, checkpoint)
        drafter = load_draft_model(settings, checkpoint, loaded)
        planned = plan_engine(loaded, settings, os.fspath(model), drafter)
        text_source = checkpoint if tokenizer is None else open_checkpoint(tokenizer, weights=False)
        with ThreadPoolExecutor(1, "unpad-tokenizer") as helper:
            building = helper.submit(load_tokenizer, text_source, chat_template)
            self._engine, store = start_engine(planned, prefix_cache=prefix_cache)
            self._close = weakref.finalize(self, self._engine.close)
            self.tokenizer: Tokenizer | None = building.result()
        if tokenizer is not None and self.tokenizer is None:
            raise CheckpointError(f"{text_source.name} has no tokenizer")

        self.plan: Plan = planned.budget.plan
        self.context: int = self.plan.context
        self.vocab_size: int = loaded.vocab_size
        self.description: str = planned.backend.description
        if self.context > loaded.context:
            logger.warning(
                f"The context of {self.context:,} tokens is longer than the {loaded.context:,} "
                "that the model was made for."
            )
        defaults = _generation_defaults(checkpoint, self.tokenizer, self.vocab_size)
        self._prompts = InputProcessor(
            self.tokenizer,
            self.vocab_size,
            self.context,
            defaults.get("bos_token_id"),
            finds_turn_ends=prefix_cache and not store.rewinds,
        )
        self._jobs = JobMaker(self._prompts, defaults, planned.needs, planned.budget)

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """Continues text or token ids. Returns a Result for each prompt."""
        return self._wait(*self._generation_jobs(prompts, options))

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        return await self._await(self._generation_jobs, prompts, options)

    def chat(self, conversations: Conversation | Sequence[Conversation], **options: Any) -> Any:
        """Answers a list of messages. Also takes tools, thinking and chat_template_kwargs."""
        return self._wait(*self._chat_jobs(conversations, options))

    async def achat(
        self, conversations: Conversation | Sequence[Conversation], **options: Any
    ) -> Any:
        return await self._await(self._chat_jobs, conversations, options)

    def stream(self, prompt: Prompt | Conversation, **options: Any) -> Generator[Piece, None, None]:
        """Yields pieces as they are generated. Closing it cancels; the last piece has the usage."""
        return handle.stream(self._engine, *self._stream_job(prompt, options))

    async def astream(
        self, prompt: Prompt | Conversation, **options: Any
    ) -> AsyncGenerator[Piece, None]:
        job, mailbox = await handle.off_loop(self._stream_job, prompt, options)
        async with aclosing(handle.astream(self._engine, job, mailbox)) as pieces:
            async for piece in pieces:
                yield piece

    def classify(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        labels: Sequence[str],
        **chat: Any,
    ) -> Any:
        """A Classification for each prompt: how likely each label, then EOS, is to follow it."""
        settings = ChatSettings.take_from(chat)
        if chat:
            raise OptionError(f"{min(chat)} is not an option of classify")
        scored = self._jobs.labels(labels)
        read = self._prompts.read_either
        return self._wait(
            *_each(prompts, lambda p: self._jobs.classify(read(p, settings), *scored))
        )

    def score(self, prompts: Prompt | Sequence[Prompt]) -> Any:
        """For each prompt, float32 [tokens - 1]: the log-probability of each next token."""
        return self._wait(*_each(prompts, lambda p: self._jobs.score(self._prompts.read(p))))

    def logits(self, prompts: Prompt | Sequence[Prompt]) -> Any:
        """For each prompt, float32 [tokens, vocabulary]."""
        return self._wait(*_each(prompts, lambda p: self._jobs.logits(self._prompts.read(p))))

    def close(self) -> None:
        """Frees the model. Calls under way raise EngineClosedError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generation_jobs(
        self, prompts: Any, options: dict[str, Any]
    ) -> tuple[list[Job[Result]], bool]:
        task = self._jobs.task(options)
        return _each(prompts, lambda p: self._jobs.generate(self._prompts.read(p), task))

    def _chat_jobs(
        self, conversations: Any, options: dict[str, Any]
    ) -> tuple[list[Job[Result]], bool]:
        settings, read = ChatSettings.take_from(options), self._prompts.read_chat
        task = self._jobs.task(options)
        return _each(conversations, lambda c: self._jobs.generate(read(c, settings), task))

    def _stream_job(
        self, prompt: Any, options: dict[str, Any]
    ) -> tuple[Job[Result], handle.EventQueue]:
        prompts, single = as_list(prompt)
        if prompts and not single:
            raise PromptError("stream takes one prompt or conversation, not a list of them")
        settings, mailbox = ChatSettings.take_from(options), handle.EventQueue()
        task = self._jobs.task(options)
        encoded = self._prompts.read_either(prompts[0] if prompts else [], settings)
        return self._jobs.generate(encoded, task, mailbox.put), mailbox

    def _wait(self, jobs: Sequence[Job[Any]], single: bool) -> Any:
        results = handle.wait(self._engine, jobs)
        return results[0] if single else results

    async def _await(self, make_jobs: Callable[..., Any], *arguments: Any) -> Any:
        jobs, single = await handle.off_loop(make_jobs, *arguments)
        results = await handle.await_all(self._engine, jobs)
        return results[0] if single else results


def machinery(llm: LLM) -> tuple[JobMaker, Engine]:
    """For unpad's own ways in, which submit jobs themselves. Not public."""
    return llm._jobs, llm._engine


def _each(given: Any, make: Callable[[Any], Job[T]]) -> tuple[list[Job[T]], bool]:
    """Every job is checked before any starts."""
    prompts, single = as_list(given)
    jobs = []
    for index, prompt in enumerate(prompts):
        try:
            jobs.append(make(prompt))
        except UnpadError as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {index}: {error}") from None
    return jobs, single


def _generation_defaults(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int
) -> Mapping[str, Any]:
    defaults = dict(checkpoint.generation_defaults)
    ends = [*defaults.get("eos_token_id", ()), tokenizer and tokenizer.eos_token_id]
    start = tokenizer.bos_token_id if tokenizer else None
    start = defaults.get("bos_token_id") if start is None else start
    # An id that the model cannot produce, as small test configs have, ends nothing.
    defaults["eos_token_id"] = [
        end for end in ends if isinstance(end, int) and 0 <= end < vocab_size
    ]
    defaults["bos_token_id"] = start if isinstance(start, int) and 0 <= start < vocab_size else None
    return defaults
