import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from unpad.cli import terminal
from unpad.cli.answer import Messages, print_answer, system_messages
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
    json: Json = False,
    options: GenerationFlags,
    engine: EngineFlags,
) -> None:
    """Talk to a model, one message to a line.

    Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.
    """
    history = system_messages(system)
    interactive = sys.stdin.isatty()
    trial = [*history, {"role": "user", "content": "Hi"}]
    check = can_answer(trial, options)
    with loaded(model, engine, check) as llm:
        check(llm._client)  # before the user has typed a message
        if interactive:
            terminal.note(f"{model} ({llm.description})\n{KEYS}")
        while True:
            try:
                line = _read_line(interactive)
                if line is None:
                    return
                if line.strip() == "/clear":
                    history = system_messages(system)
                    terminal.note("The conversation is forgotten.")
                elif line.strip():
                    _take_turn(llm, history, checked_text(line, "the message"), options, json)
            except (KeyboardInterrupt, PromptError) as problem:
                if not interactive:
                    raise  # a script's later messages assume that this one was answered
                if isinstance(problem, PromptError):
                    terminal.error(str(problem))
                else:
                    terminal.note("Stopped. Ctrl-D leaves.")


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
    llm: "LLM", history: Messages, text: str, options: dict[str, Any], as_json: bool
) -> None:
    """The turn joins the history if any answer was shown, even one that Ctrl-C cut short."""
    message = {"role": "user", "content": text}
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
