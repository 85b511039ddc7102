"""The public class."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Any, Never, Protocol, Self, TypeVar, Unpack, overload

from unpad.arrays import Floats
from unpad.config import (
    BUCKET_SIZE,
    STEP_TOKENS,
    BackendName,
    Dtype,
    EngineConfig,
    KVDtype,
    Quant,
    Source,
)
from unpad.decoding.options import GenerationKwargs
from unpad.decoding.results import Classification, Piece, Result, Transcription
from unpad.engine import Stats
from unpad.errors import OptionError, PromptError
from unpad.frontend import streams
from unpad.frontend.client import Client
from unpad.frontend.embeddings import Embed, Rerank
from unpad.frontend.preflight import download_checked
from unpad.frontend.prompts import Chat, ChatKwargs, ChatSettings, Conversation, Prompt, as_list
from unpad.frontend.request import Request, Task
from unpad.frontend.tasks import Classify, Generate, Logits, Score
from unpad.frontend.together import load_together
from unpad.frontend.transcription import (
    Transcribe,
    TranscribeKwargs,
    Transcriber,
    checked_audios,
    or_raise,
)
from unpad.media.audio import AudioInput, as_recordings
from unpad.media.images import read_picture
from unpad.options import options_of, show
from unpad.state.budget import Plan
from unpad.text import Tokenizer

# A str is also an iterable of str, so each call's overload for one prompt comes first.
# mypy: disable-error-code="overload-overlap"

T = TypeVar("T")
Call = tuple[list[Request[T]], bool]  # the requests, and whether to return one result, not a list


class GenerateOptions(GenerationKwargs, total=False):
    """The keyword arguments of generate."""

    adapter: str | None


class ClassifyOptions(ChatKwargs, total=False):
    """The keyword arguments of classify."""

    adapter: str | None


class ChatOptions(GenerateOptions, ChatKwargs, total=False):
    """The keyword arguments of chat and stream."""


class _Array(Protocol):
    """An array or tensor of ids. Its type does not say whether it holds one prompt or several."""

    def tolist(self) -> Any: ...


class LLM:
    """A loaded language model.

    >>> llm = unpad.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quant="q8_0")
    >>> llm.chat("Name three rivers.", max_new_tokens=60).text
    >>> [result.text for result in llm.generate(["Once upon", "In 1887"], max_new_tokens=20)]

    Each call takes one prompt and returns one result, or takes any iterable of prompts and returns
    a list. Calls from any number of threads and tasks are batched together. Every mistake raises
    a subclass of `unpad.UnpadError`. Use `with`, or `close()`, to free the model at once. A model
    that lacks a call, as BERT lacks `generate`, says which it has.

    Args:
        model: A hub id, "hub-id:Q4_K_M" for a GGUF file on the hub, a folder, or a .gguf file.
            A PEFT adapter's folder or hub id loads its base model, with that adapter on.
        quant: "q8_0" or "q4_0" quantises the weights at load. None keeps them as stored.
        kv_dtype: The KV cache's type: "float16", "float32" or "q8_0".
        device: "auto", "cpu", "cuda" or "cuda:N".
        backend: "auto", "native" (the CPU kernels) or "torch".
        dtype: The type to compute in: "auto", "bfloat16", "float16" or "float32".
        threads: CPU threads. The default is the cores that this process may use.
        context: The longest sequence. The default is the model's, lowered to fit memory.
        memory: The budget for weights and KV cache, in bytes or as "6GiB".
        step_tokens: The most tokens in one step. If it is left out, a GPU takes up to 8,192.
        prefix_cache: Whether prompts that start alike share their KV cache across calls.
        cache_dir: A folder that keeps the prefix cache across restarts. None keeps it in memory.
        cache_dir_size: The most to keep in that folder, in bytes or as "10GiB".
        draft: Speculative decoding: "auto", "ngram", "mtp", "self", a smaller model, or None.
        adapters: PEFT LoRA adapters, as {name: folder or hub id}. Calls choose one by name.
        adapter: The folder or hub id of one that is on, unless a call names another.
        tensor_parallel: How many devices to split the model over.
        bucket_size: A CUDA graph's context is a multiple of this many tokens. If it is left out,
            contexts double from 128.
        max_graphs: The most CUDA graphs to keep; 0 uses none.
        warm_up: Whether to capture CUDA graphs at load, not when first needed.
        tokenizer: Another checkpoint to take the tokenizer from.
        chat_template: Jinja source, or its file, in place of the model's chat template.
        mmproj: A GGUF model's vision tower: a path, or the end of a name in the model's repository.
            The default is the one beside the model.
        image_tokens: The most tokens for one image; a larger one is scaled down. The default is
            the model's own limit, up to 4,096.
        random_weights: Whether to run the model's shape on random weights, for timing.

    Attributes:
        tokenizer: None if the checkpoint has none; prompts must then be token ids.
        plan: The memory plan, in bytes.
        context: The longest sequence, prompt and output together; in an encoder-decoder, each.
        vocab_size: The width of the logits.
        description: The back end, instruction set and threads in use.
    """

    def __init__(
        self,
        model: Source,
        *,
        quant: Quant | None = None,
        kv_dtype: KVDtype = "float16",
        device: str = "auto",
        backend: BackendName = "auto",
        dtype: Dtype = "auto",
        threads: int | None = None,
        context: int | None = None,
        memory: int | str | None = None,
        step_tokens: int = STEP_TOKENS,
        prefix_cache: bool = True,
        cache_dir: Source | None = None,
        cache_dir_size: int | str = "10GiB",
        draft: Source | None = "auto",
        adapters: Mapping[str, Source] | None = None,
        adapter: Source | None = None,
        tensor_parallel: int = 1,
        bucket_size: int = BUCKET_SIZE,
        max_graphs: int = 64,
        warm_up: bool = False,
        tokenizer: Source | None = None,
        chat_template: str | None = None,
        mmproj: Source | None = None,
        image_tokens: int | None = None,
        random_weights: bool = False,
        **unknown: Never,
    ) -> None:
        arguments = locals()
        if unknown:
            raise OptionError(f"{min(unknown)} is not an argument of LLM")
        config = EngineConfig(**{name: arguments[name] for name in options_of(EngineConfig)})
        del arguments  # it refers to self
        download_checked(model, config)
        self._open(Client(model, config))

    @classmethod
    def together(cls, models: Iterable[Source], **arguments: Any) -> list[Self]:
        """Loads several models, which share one memory budget and take turns on the cores.

        >>> chat, embedder = unpad.LLM.together(
        ...     ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"],
        ...     memory="1GiB",
        ... )

        Args:
            models: As for `LLM`. Each result is closed on its own.
            **arguments: Those of `LLM`. `quant`, `context`, `image_tokens` and a q8_0 `kv_dtype`
                are for the language models, and leave an embedder or Whisper alone. `draft`,
                `tokenizer`, `chat_template`, `mmproj`, `tensor_parallel` and adapters are for the
                first one.
        """
        if unknown := arguments.keys() - options_of(EngineConfig):
            raise OptionError(f"{min(unknown)} is not an argument of LLM")
        if isinstance(models, str | bytes) or not isinstance(models, Iterable):
            raise OptionError(f"models must be a list of models, not {show(models)}")
        clients = load_together(list(models), EngineConfig(**arguments))
        return [cls.__new__(cls)._open(client) for client in clients]

    def _open(self, client: Client) -> Self:
        self._client = client
        self.tokenizer: Tokenizer | None = client.inputs.tokenizer
        self.plan: Plan = client.plan
        self.context: int = client.plan.context
        self.vocab_size: int = client.inputs.vocab_size
        self.description: str = client.description
        return self

    @property
    def stats(self) -> Stats:
        """Counts of steps, tokens, cache hits and drafts, and the requests that are running."""
        return self._client.stats

    @overload
    def generate(self, prompts: Prompt, **options: Unpack[GenerateOptions]) -> Result: ...
    @overload
    def generate(self, prompts: _Array, **options: Unpack[GenerateOptions]) -> Any: ...
    @overload
    def generate(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Result]: ...
    def generate(self, prompts: Any, **options: Any) -> Any:
        """Continues text or token ids.

        >>> llm.generate("Once upon a time", max_new_tokens=32, temperature=0.8, seed=1).text

        An option that is left out, or None, takes the checkpoint's value and then the default
        given here. Options that transformers has mean what they mean there.

        Args:
            prompts: A string or a list of token ids, or an iterable of those.
            adapter: The name of one of the model's `adapters` (none). Every call takes it.
            max_new_tokens: The most tokens to generate (the rest of the context).
            max_thinking_tokens: After this many tokens of reasoning, its closing marker is forced,
                and the model answers. They count towards max_new_tokens (no limit).
            min_new_tokens: EOS is banned until then, unless a constraint leaves nothing else (0).
            do_sample: Whether to sample instead of taking the likeliest token (False).
            temperature: Above 0 turns sampling on, unless do_sample=False; 0 is greedy (1).
            top_k, top_p, min_p: Filters for sampling (0, 1 and 0: all off).
            seed: Makes sampling repeatable, whatever else is in the batch (random).
            repetition_penalty: Above 1 discourages tokens of the prompt and the output (1).
            presence_penalty, frequency_penalty: Subtracted from the logit of a token that is in
                the output, once or for each use (0).
            no_repeat_ngram_size: No run of this many tokens occurs twice (0: off).
            logit_bias: {token id: bias}; -inf bans the token.
            suppress_tokens, begin_suppress_tokens: Ids that are never generated, or never first.
            num_beams: The width of beam search (1).
            num_return_sequences: How many beams or samples are in `Result.outputs` (1).
            length_penalty: A beam's score is divided by its length to this power (1).
            early_stopping: When beam search ends: True, False or "never" (False).
            stop: A string or strings. The text ends before the first match.
            eos_token_id: An id or ids that end the output (the checkpoint's).
            ignore_eos: Whether to carry on past EOS tokens (False).
            logprobs: True, or a number of top alternatives, fills each output's `logprobs`.
            json_schema: A schema, its JSON or a pydantic class. See `Result.parsed`. The model
                may add keys, unless the schema forbids that, as pydantic's `extra="forbid"` does.
            regex: The output matches this regular expression.
            choices: The output is one of these strings.
        """
        return self._run(self._generate(prompts, options))

    @overload
    async def agenerate(self, prompts: Prompt, **options: Unpack[GenerateOptions]) -> Result: ...
    @overload
    async def agenerate(self, prompts: _Array, **options: Unpack[GenerateOptions]) -> Any: ...
    @overload
    async def agenerate(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Result]: ...
    async def agenerate(self, prompts: Any, **options: Any) -> Any:
        """As `generate`. Cancelling the task cancels its requests.

        >>> result = await llm.agenerate("Once upon a time", max_new_tokens=32)
        """
        return await self._arun(await self._in_thread(self._generate, prompts, options))

    @overload
    def chat(self, conversations: str | Conversation, **options: Unpack[ChatOptions]) -> Result: ...
    @overload
    def chat(
        self, conversations: Iterable[str | Conversation], **options: Unpack[ChatOptions]
    ) -> list[Result]: ...
    def chat(self, conversations: Any, **options: Any) -> Any:
        """Answers a conversation, through the model's chat template.

        >>> llm.chat("Hi").text
        >>> llm.chat([{"role": "user", "content": "Weather in Oslo?"}], tools=[weather]).tool_calls

        Args:
            conversations: A list of messages with `role` and `content`, or a string as the one
                user message, or an iterable of those. `content` may be a list of parts:
                `{"type": "text", "text": ...}`, OpenAI's `image_url` with a data URL, and
                `{"type": "image", "image": ...}` with a path, a file's bytes or a PIL image.
            tools: Python functions, described by their type hints and docstrings, or tools in
                OpenAI's shape. The calls are returned in `Result.tool_calls`, and not run.
            tool_choice: "auto", "none", "required", or OpenAI's dict for one function or several.
            parallel_tool_calls: Whether a reply may have several calls (True).
            continue_final_message: Whether to go on from the last message's text (False).
            thinking: Turns a reasoning model's thinking on or off (the template's default).
            chat_template_kwargs: Further variables for the template.
            **options: Those of `generate`.
        """
        return self._run(self._chat(conversations, options))

    @overload
    async def achat(
        self, conversations: str | Conversation, **options: Unpack[ChatOptions]
    ) -> Result: ...
    @overload
    async def achat(
        self, conversations: Iterable[str | Conversation], **options: Unpack[ChatOptions]
    ) -> list[Result]: ...
    async def achat(self, conversations: Any, **options: Any) -> Any:
        """As `chat`. Cancelling the task cancels its requests.

        >>> result = await llm.achat("Hi", max_new_tokens=32)
        """
        return await self._arun(await self._in_thread(self._chat, conversations, options))

    def stream(
        self, prompt: Prompt | Conversation | _Array, **options: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Yields one prompt's or conversation's output as it is generated.

        >>> for piece in llm.stream([{"role": "user", "content": "Name three rivers."}]):
        ...     print(piece.text, end="")

        A string is continued as by `generate`; a list of messages is answered as by `chat`, whose
        options apply. The last piece has the usage. Beams come whole, at the end. Closing the
        generator cancels the request.
        """
        return streams.stream(self._client, self._stream(prompt, dict(options)))

    async def astream(
        self, prompt: Prompt | Conversation | _Array, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`.

        >>> async for piece in llm.astream("Once upon a time"):
        ...     print(piece.text, end="")
        """
        request = await self._in_thread(self._stream, prompt, dict(options))
        pieces = streams.Pieces(request)
        with self._client.submit([request]) as handle:
            while handle.pending:
                for piece in pieces.of(await handle.aevents()):
                    yield piece

    @overload
    def classify(
        self, prompts: Prompt | Conversation, labels: Iterable[str], **chat: Unpack[ClassifyOptions]
    ) -> Classification: ...
    @overload
    def classify(
        self, prompts: _Array, labels: Iterable[str], *, adapter: str | None = None
    ) -> Any: ...
    @overload
    def classify(
        self,
        prompts: Iterable[Prompt | Conversation],
        labels: Iterable[str],
        **chat: Unpack[ClassifyOptions],
    ) -> list[Classification]: ...
    def classify(self, prompts: Any, labels: Iterable[str], **chat: Any) -> Any:
        """Gives each label's probability of following the prompt, and then ending the output.

        >>> question = [{"role": "user", "content": "Is 'I love it' positive or negative?"}]
        >>> llm.classify(question, ["positive", "negative"]).label

        Args:
            prompts: Text, token ids or a conversation, or an iterable of those.
            labels: 1 to 4,096 distinct strings.
            **chat: `adapter`, and for conversations the options that `chat` adds to `generate`.
        """
        client, settings = self._using(chat), ChatSettings.take_from(chat)
        if chat:
            raise OptionError(f"{min(chat)} is not an option of classify")
        return self._run(_prepare(client, prompts, Classify(client, labels), settings.apply_to))

    @overload
    def score(self, prompts: Prompt, *, adapter: str | None = None) -> Floats: ...
    @overload
    def score(self, prompts: _Array, *, adapter: str | None = None) -> Any: ...
    @overload
    def score(self, prompts: Iterable[Prompt], *, adapter: str | None = None) -> list[Floats]: ...
    def score(self, prompts: Any, *, adapter: str | None = None) -> Any:
        """The log-probability of each token after the first, as float32 [tokens - 1].

        >>> perplexity = numpy.exp(-llm.score("The sky is blue.").mean())
        """
        self._client.require("score")
        return self._run(_prepare(self._client.using(adapter), prompts, Score()))

    @overload
    def logits(self, prompts: Prompt, *, adapter: str | None = None) -> Floats: ...
    @overload
    def logits(self, prompts: _Array, *, adapter: str | None = None) -> Any: ...
    @overload
    def logits(self, prompts: Iterable[Prompt], *, adapter: str | None = None) -> list[Floats]: ...
    def logits(self, prompts: Any, *, adapter: str | None = None) -> Any:
        """The logits at every position, as float32 [tokens, vocabulary].

        >>> next_token = llm.logits("The sky is")[-1].argmax()
        """
        self._client.require("logits")
        return self._run(_prepare(self._client.using(adapter), prompts, Logits(self.vocab_size)))

    def embed(
        self,
        texts: Prompt | _Array | Iterable[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        adapter: str | None = None,
    ) -> Floats:
        """Embeddings, as float32 [texts, width], or [width] for one text outside a list.

        >>> vectors = unpad.LLM("sentence-transformers/all-MiniLM-L6-v2").embed(["Hi", "Hello"])
        >>> similarity = vectors[0] @ vectors[1]

        They are pooled and normalised as the checkpoint's sentence-transformers files say. A text
        that is longer than the checkpoint's maximum, or than `context`, is cut, with a warning.

        Args:
            texts: A string or a list of token ids, or an iterable of those.
            prompt: Put before each text, such as "query: " (the checkpoint's default prompt).
            prompt_name: One of the checkpoint's prompts, such as "query", in place of `prompt`.
            dimensions: Keep this many columns, of a model that was trained to allow that (all).
        """
        task = Embed(self._client.using(adapter), prompt, prompt_name, dimensions)
        requests, single = self._pooled(task, texts)
        return task.stack(self._client.run(requests))[0 if single else slice(None)]

    async def aembed(
        self,
        texts: Prompt | _Array | Iterable[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        adapter: str | None = None,
    ) -> Floats:
        """As `embed`. Cancelling the task cancels its requests.

        >>> vectors = await llm.aembed(["Hi", "Hello"])
        """
        task = Embed(self._client.using(adapter), prompt, prompt_name, dimensions)
        requests, single = await self._in_thread(self._pooled, task, texts)
        return task.stack(await self._aresults(requests))[0 if single else slice(None)]

    @overload
    def rerank(self, query: str, documents: str, *, adapter: str | None = None) -> float: ...
    @overload
    def rerank(
        self, query: str, documents: Iterable[str], *, adapter: str | None = None
    ) -> Floats: ...
    def rerank(self, query: str, documents: Any, *, adapter: str | None = None) -> Any:
        """A cross-encoder's raw score for each document, as float32, in the documents' order.

        >>> llm = unpad.LLM("cross-encoder/ms-marco-MiniLM-L6-v2")
        >>> best = documents[llm.rerank("How long is the Nile?", documents).argmax()]

        Of a pair that is too long, the longer text is cut, with a warning.
        """
        requests, single = self._pooled(
            task := Rerank(self._client.using(adapter), query), documents
        )
        scores = task.stack(self._client.run(requests))[:, 0]
        return float(scores[0]) if single else scores

    @overload
    async def arerank(self, query: str, documents: str, *, adapter: str | None = None) -> float: ...
    @overload
    async def arerank(
        self, query: str, documents: Iterable[str], *, adapter: str | None = None
    ) -> Floats: ...
    async def arerank(self, query: str, documents: Any, *, adapter: str | None = None) -> Any:
        """As `rerank`. Cancelling the task cancels its requests.

        >>> scores = await llm.arerank("How long is the Nile?", documents)
        """
        task = await self._in_thread(Rerank, self._client.using(adapter), query)
        requests, single = await self._in_thread(self._pooled, task, documents)
        scores = task.stack(await self._aresults(requests))[:, 0]
        return float(scores[0]) if single else scores

    @overload
    def transcribe(
        self, audio: AudioInput, **options: Unpack[TranscribeKwargs]
    ) -> Transcription: ...
    @overload
    def transcribe(
        self, audio: Iterable[AudioInput], **options: Unpack[TranscribeKwargs]
    ) -> list[Transcription]: ...
    def transcribe(self, audio: Any, **options: Any) -> Any:
        """Turns speech of any length into text, with a Whisper model.

        >>> result = unpad.LLM("openai/whisper-small").transcribe("talk.mp3", timestamps=True)
        >>> result.text, result.language, result.segments[0].end

        Args:
            audio: A path, a file's bytes, or float samples at 16 kHz, or an iterable of those.
                Files need the extra `media`.
            language: A code such as "de", or an English name (detected in the first speech).
            task: "transcribe", or "translate" for a translation into English ("transcribe").
            timestamps: Whether to split the text into timed segments (False). Audio of over 30
                seconds always is.
            prompt: Text that seems to come before each window, such as the spelling of names.
            num_beams: The width of beam search (5, or 1 with a temperature).
            length_penalty, early_stopping, temperature, seed, max_new_tokens, min_new_tokens,
            repetition_penalty, no_repeat_ngram_size, suppress_tokens, adapter: As in `generate`,
                for each window of 30 seconds.
        """
        transcriber, single = self._transcriber(audio, options)
        with closing(transcriber.run()) as ends:
            results = [result for _, result in sorted(map(or_raise, ends))]
        return results[0] if single else results

    @overload
    async def atranscribe(
        self, audio: AudioInput, **options: Unpack[TranscribeKwargs]
    ) -> Transcription: ...
    @overload
    async def atranscribe(
        self, audio: Iterable[AudioInput], **options: Unpack[TranscribeKwargs]
    ) -> list[Transcription]: ...
    async def atranscribe(self, audio: Any, **options: Any) -> Any:
        """As `transcribe`. Cancelling the task cancels its requests.

        >>> result = await llm.atranscribe("talk.mp3")
        """
        transcriber, single = await self._in_thread(self._transcriber, audio, options)
        async with aclosing(transcriber.arun()) as ends:
            results = [result for _, result in sorted([or_raise(it) async for it in ends])]
        return results[0] if single else results

    def close(self) -> None:
        """Frees the model. Calls that are running, and later ones, raise EngineClosedError."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, prompts: Any, options: dict[str, Any]) -> Call[Result]:
        client = self._using(options)
        return _prepare(client, prompts, Generate.of(client, options))

    def _chat(self, conversations: Any, options: dict[str, Any]) -> Call[Result]:
        def as_chat(given: Any) -> Chat:
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            return Chat(messages, settings, read_picture)

        self._client.require("chat")
        client, settings = self._using(options), ChatSettings.take_from(options)
        return _prepare(client, conversations, Generate.of(client, options), as_chat)

    def _stream(self, prompt: Any, options: dict[str, Any]) -> Request[Result]:
        prompts, single = as_list(prompt)
        if prompts and not single:
            raise PromptError("stream takes one prompt or conversation, not a list of them")
        client, settings = self._using(options), ChatSettings.take_from(options)
        task = Generate.of(client, options, stream=True)
        return client.prepare(settings.apply_to(prompts[0] if prompts else []), task)

    def _pooled(self, task: Embed | Rerank, given: Any) -> Call[Floats]:
        inputs, single = as_list(given)
        requests = task.requests(inputs)
        task.warn_of_cuts(len(inputs))
        return requests, single

    def _transcriber(self, given: Any, options: dict[str, Any]) -> tuple[Transcriber, bool]:
        task, (recordings, single) = Transcribe(self._client, options), as_recordings(given)
        return Transcriber(task, checked_audios(recordings)), single

    def _using(self, options: dict[str, Any]) -> Client:
        return self._client.using(options.pop("adapter", None))

    def _run(self, call: Call[T]) -> T | list[T]:
        requests, single = call
        results = self._client.run(requests)
        return results[0] if single else results

    async def _arun(self, call: Call[T]) -> T | list[T]:
        requests, single = call
        results = await self._aresults(requests)
        return results[0] if single else results

    async def _aresults(self, requests: list[Request[T]]) -> list[T]:
        with self._client.submit(requests) as handle:
            return await handle.aresults()

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await self._client.in_thread(lambda: work(*arguments))


def _prepare(
    client: Client, given: Any, task: Task[T], wrap: Callable[[Any], Any] = lambda prompt: prompt
) -> Call[T]:
    prompts, single = as_list(given)
    return client.prepare_all(list(map(wrap, prompts)), task), single
