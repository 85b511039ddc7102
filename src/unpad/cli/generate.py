import sys
from typing import Annotated

import typer

from unpad.cli import terminal
from unpad.cli.answer import (
    Images,
    Messages,
    open_pictures,
    print_answer,
    system_messages,
    user_message,
)
from unpad.cli.flags import Encoding, EngineFlags, GenerationFlags, Json, Model, System
from unpad.cli.loading import can_answer, loaded
from unpad.cli.text_input import checked_text, read_standard_input


def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Default: standard input.")
    ] = None,
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user message.")
    ] = False,
    system: System = None,
    image: Images = None,
    encoding: Encoding = None,
    json: Json = False,
    options: GenerationFlags,
    engine: EngineFlags,
) -> None:
    """Continue a prompt, printing the text as it comes.

    Generation options that are left out take the checkpoint's values. --image implies --chat.
    """
    pictures = open_pictures(image)
    if prompt is None:
        if sys.stdin.isatty():
            terminal.note("Type the prompt, then Ctrl-D.")
        prompt = read_standard_input(encoding)
    request: str | Messages = checked_text(prompt, "the prompt")
    if chat or pictures or system is not None:
        request = [*system_messages(system), user_message(prompt, pictures)]
    with loaded(model, engine, can_answer(request, options)) as llm:
        summary = print_answer(llm, request, options, json)
        if summary.context_full:
            terminal.warning(f"the text ends here because the context of {llm.context} is full")
        terminal.note(f"{summary.speed} ({llm.description})")
