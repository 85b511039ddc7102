import os
import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from unpad.cli import terminal
from unpad.cli.answer import (
    Images,
    Messages,
    open_pictures,
    print_answer,
    system_messages,
    user_message,
)
from unpad.cli.flags import EngineFlags, GenerationFlags, Json, Model, System
from unpad.cli.loading import can_answer, loaded
from unpad.cli.text_input import checked_text
from unpad.errors import ContextLengthError, PromptError

if TYPE_CHECKING:
    from unpad.llm import LLM

KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves."


def chat(
    model: Model,
    *,
    system: System = None,
    image: Images = None,
    json: Json = False,
    options: GenerationFlags,
    engine: EngineFlags,
) -> None:
    """Talk to a model, one message to a line.

    Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves. For a model that
    sees, /image FILE sends a picture with the next message.
    """
    history, pictures = system_messages(system), open_pictures(image)
    interactive = sys.stdin.isatty()
    trial = [*history, user_message("Hi", pictures)]
    check = can_answer(trial, options)
    with loaded(model, engine, check) as llm:
        check(llm._client)  # before the user has typed a message
        if interactive:
            terminal.note(f"{model} ({llm.description})\n{KEYS}")
            if llm._client.inputs.vision:
                terminal.note("/image FILE sends a picture with the next message.")
        while True:
            try:
                line = _read_line(interactive)
                if line is None:
                    return
                if line.strip() == "/clear":
                    history, pictures = system_messages(system), []
                    terminal.note("The conversation is forgotten.")
                elif line.split()[:1] == ["/image"]:
                    more = open_pictures(_paths(line.strip().removeprefix("/image").strip()))
                    can_answer([user_message("Hi", pictures + more)], options)(llm._client)
                    pictures += more
                    terminal.note(f"Pictures for the next message: {len(pictures)}.")
                elif line.strip():
                    message = user_message(checked_text(line, "the message"), pictures)
                    pictures = []
                    _take_turn(llm, history, message, options, json)
            except (KeyboardInterrupt, PromptError) as problem:
                if not interactive:
                    raise  # a script's later messages assume that this one was answered
                if isinstance(problem, PromptError):
                    terminal.error(str(problem))
                else:
                    terminal.note("Stopped. Ctrl-D leaves.")


def _paths(text: str) -> list[str]:
    """One path as it is, or any number as a shell takes them: terminals quote a dropped file."""
    if not text:
        raise PromptError("/image needs a file, as in /image photo.jpg")
    with suppress(ValueError):
        paths = shlex.split(text)
        if len(paths) == 1 or all(os.path.exists(os.path.expanduser(it)) for it in paths):
            return [text] if os.path.exists(text) else paths
    return [text]


def _read_line(interactive: bool) -> str | None:
    if not interactive:
        line = sys.stdin.readline()
        return line.removeprefix("\ufeff").rstrip("\r\n") if line else None
    try:
        if not sys.stdout.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
            return input()
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        return input("> ")
    except EOFError:
        terminal.note("")
        return None
    except KeyboardInterrupt:
        terminal.note("")
        raise


def _take_turn(
    llm: "LLM", history: Messages, message: dict[str, Any], options: dict[str, Any], as_json: bool
) -> None:
    """The turn joins the history if any answer was shown, even one that Ctrl-C cut short."""
    shown: list[str] = []
    try:
        summary = print_answer(llm, [*history, message], options, as_json, shown.append)
    except ContextLengthError as error:
        earlier_turns = any(turn["role"] != "system" for turn in history)
        advice = "Type /clear to start again" if earlier_turns else "Send a shorter one"
        raise ContextLengthError(
            f"{error}\nThe message was not sent. {advice}, or run with a larger --context."
        ) from error
    finally:
        if shown:
            history += [message, {"role": "assistant", "content": "".join(shown)}]
    if summary.context_full:
        terminal.warning(
            f"the answer was cut short: the context of {llm.context} tokens is full. "
            "Type /clear to start again, or run with a larger --context."
        )
    terminal.note(summary.speed)
