"""What the endpoints that generate text share: from prompts and options to limited requests."""

from dataclasses import replace
from typing import Any, ClassVar

from unpad.decoding.results import Result
from unpad.errors import ContextLengthError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.frontend.request import Request, Task
from unpad.frontend.tasks import Generate
from unpad.protocols import limits
from unpad.protocols.base import Endpoint, Json

# A response within these is formatted in a moment.
FEW_SEQUENCES, FEW_VALUES = 16, 1 << 14


class Generation(Endpoint[Result]):
    call = "generate"
    prompt_field: ClassVar[str]  # of the body, for errors
    chats: ClassVar[bool] = False  # whether it needs a chat template

    @classmethod
    def unavailable(cls, client: Client) -> str | None:
        reason, tokenizer = super().unavailable(client), client.inputs.tokenizer
        if reason or not cls.chats or (tokenizer and tokenizer.chat_template):
            return reason
        try:
            client.inputs.render(Chat([{"role": "user", "content": "Hi"}], ChatSettings()))
        except UnpadError as error:  # it says why there is no template
            return str(error)
        return None

    def generate(
        self, prompts: list[Any], options: Json, *, stream: bool, echo: bool = False
    ) -> list[Request[Result]]:
        """For `parse`: a request for each text, list of ids or Chat, with LLM's `options`.

        The options include `max_new_tokens`, `num_beams` and `num_return_sequences`.
        """
        sequences = len(prompts) * max(options["num_return_sequences"], options["num_beams"])
        what = "sequences (prompts times n or num_beams)"
        limits.require(sequences, limits.MAX_SEQUENCES, what, "prompt")
        if self.on_server:
            limits.check_options(options, sequences)
        self.streams = stream and self.on_server
        task = Generate.of(self.client, options, stream=self.streams, prompt_logprobs=echo)
        context, top = self.client.plan.context, task.options.logprobs
        if self.on_server:
            most = limits.output_limit(options["max_new_tokens"], context, sequences, top)
            task = replace(task, output_limit=most)
        longest = min(task.options.max_new_tokens or context, context)
        values = sequences * longest * (0 if top is None else top + 1)
        self.may_be_large = sequences > FEW_SEQUENCES or values > FEW_VALUES
        self.streams_large_events = echo or task.options.num_beams > 1
        self.options = task.options
        try:
            counted: Task[Result] = limits.Counted(task, context) if self.on_server else task
            self.requests: list[Request[Result]] = self.client.prepare_all(prompts, counted)
        except ContextLengthError as error:
            longest = limits.max_input_tokens(self.client)
            raise limits.too_long(error, longest, self.prompt_field) from None
        return self.requests
