"""Gathers the commands, and turns a user's mistake into one message."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import unpad
from unpad.cli import terminal
from unpad.cli.flags import expand_flag_groups

# Each is a module of this package with a function of the same name. All are imported for --help,
# so they import the engine and anything else that is slow inside their functions.
COMMANDS = (
    "generate", "chat", "batch", "embed", "transcribe", "serve", "train", "plan", "perplexity",
    "bench",
)  # fmt: skip


def run(arguments: list[str]) -> None:
    terminal.prepare_streams()
    wanted = [name for name in COMMANDS if arguments[:1] == [name]] or list(COMMANDS)
    try:
        build_app(wanted)(arguments, prog_name="unpad")
    except (unpad.UnpadError, OSError) as error:  # OSError: such as no folder for temporary files
        terminal.error(str(error))
        sys.exit(1)
    except MemoryError:
        terminal.error("out of memory; try a smaller --context, or --quant")
        sys.exit(1)


def build_app(commands: list[str]) -> typer.Typer:
    # Plain help and errors: rich's take longer to import than a model takes to load.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in commands:
        app.command(name)(expand_flag_groups(getattr(import_module(f"unpad.cli.{name}"), name)))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from unpad.cli.version import describe

        terminal.write(describe())
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Show the version, instruction set, threads and back ends.",
            callback=_show_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """Run language models without computing what nobody asked for."""
