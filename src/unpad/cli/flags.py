"""`LLM`'s arguments and the generation options as flags, declared once for all commands.

A command names a group as a keyword parameter (`engine: EngineFlags`) and receives a dict of the
flags that were given. Defaults and checks therefore stay with the engine.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from unpad.cli.text_input import read_text_file
from unpad.errors import DataError, OptionError


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    metavar: str | None
    help: str
    convert: Callable[[Any], Any] | None = None

    def parameter(self) -> inspect.Parameter:
        option = typer.Option(help=self.help, metavar=self.metavar, show_default=False)
        annotation: Any = Annotated[self.kind | None, option]
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.name, keyword, default=None, annotation=annotation)


@dataclass(frozen=True)
class FlagGroup:
    flags: tuple[Flag, ...]

    def take(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {}
        for flag in self.flags:
            value = values.pop(flag.name)
            if value is not None and value != []:
                given[flag.name] = flag.convert(value) if flag.convert else value
        return given


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer one parameter for each flag of the command's groups."""
    groups: dict[str, FlagGroup] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        marker = next(iter(get_args(parameter.annotation)[1:]), None)
        if isinstance(marker, FlagGroup):
            groups[name] = marker
            parameters += [flag.parameter() for flag in marker.flags]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        grouped = {name: group.take(values) for name, group in groups.items()}
        command(**values, **grouped)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _memory(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _draft(text: str) -> str | None:
    return None if text == "none" else text


def _schema(text: str) -> str:
    if text.lstrip().startswith("{"):
        return text
    try:
        return read_text_file(Path(text))
    except (DataError, ValueError) as error:
        raise OptionError(f"--json-schema takes JSON or a file that holds it: {error}") from None


def _early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text.lower())


def _logit_bias(entries: list[str]) -> dict[int, float]:
    biases = {}
    for entry in entries:
        token, _, bias = entry.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise OptionError(f"--logit-bias takes ID=BIAS, as in 13=-2.5, not {entry!r}") from None
    return biases


ENGINE = (
    Flag("quant", str, "TYPE", "Quantise at load: q8_0 or q4_0. Default: as stored."),
    Flag("kv_dtype", str, "TYPE", "Type of cached keys and values: float16, float32 or q8_0."),
    Flag("device", str, "NAME", "auto, cpu, cuda or cuda:N."),
    Flag("backend", str, "NAME", "auto, native or torch."),
    Flag("dtype", str, "TYPE", "What the torch back end computes in: bfloat16, float16, float32."),
    Flag("threads", int, "N", "Default: the cores that this process may use."),
    Flag("context", int, "N", "Longest sequence. Default: the model's, lowered to fit memory."),
    Flag("memory", str, "SIZE", "Budget, in bytes or as 6GiB.", _memory),
    Flag("step_tokens", int, "N", "Most tokens in one step."),
    Flag("prefix_cache", bool, None, "Reuse the work of earlier prompts that start alike."),
    Flag("draft", str, "NAME", "What guesses tokens: auto, ngram, mtp, a model or none.", _draft),
    Flag("tensor_parallel", int, "N", "Devices to split the model over."),
    Flag("bucket_size", int, "N", "Tokens between one decode graph's context and the next's."),
    Flag("max_graphs", int, "N", "Most CUDA graphs to keep; 0 captures none."),
    Flag("warm_up", bool, None, "Capture decode graphs at load, not when first needed."),
    Flag("tokenizer", str, "MODEL", "Take the tokenizer from another checkpoint."),
    Flag("chat_template", str, "TEMPLATE", "Jinja source, or its file, in place of the model's."),
    Flag("random_weights", bool, None, "Run the model's shape on random weights, for timing."),
)

GENERATION = (
    Flag("max_new_tokens", int, "N", "Most tokens to generate."),
    Flag("min_new_tokens", int, "N", "Forbid end-of-sequence tokens until this many."),
    Flag("do_sample", bool, None, "Sample, or take the likeliest token."),
    Flag("temperature", float, "X", "0 is greedy; above 0 turns sampling on."),
    Flag("top_k", int, "N", "Sample from the N likeliest tokens."),
    Flag("top_p", float, "X", "Sample from the likeliest tokens that add up to X."),
    Flag("min_p", float, "X", "Drop tokens under X times the likeliest's probability."),
    Flag("seed", int, "N", "Make sampling repeatable."),
    Flag("repetition_penalty", float, "X", "Above 1 discourages tokens seen before."),
    Flag("presence_penalty", float, "X", "Subtract X from the logits of tokens generated before."),
    Flag("frequency_penalty", float, "X", "The same, once for each time that they were."),
    Flag("no_repeat_ngram_size", int, "N", "Never repeat a run of N tokens."),
    Flag("logit_bias", list[str], "ID=BIAS", "Add to a token's logit. Repeatable.", _logit_bias),
    Flag("num_beams", int, "N", "Width of beam search."),
    Flag("num_return_sequences", int, "N", "How many outputs to return."),
    Flag("length_penalty", float, "X", "Divide a beam's score by its length to the power X."),
    Flag("early_stopping", str, "MODE", "When beams end: true, false or never.", _early_stopping),
    Flag("stop", list[str], "TEXT", "End before this text. Repeatable."),
    Flag("eos_token_id", list[int], "ID", "End at this token. Repeatable."),
    Flag("ignore_eos", bool, None, "Carry on past end-of-sequence tokens."),
    Flag("choices", list[str], "TEXT", "Limit the output to one of these. Repeatable."),
    Flag("json_schema", str, "JSON", "Limit the output to a JSON schema, or its file's.", _schema),
    Flag("regex", str, "PATTERN", "Limit the output to a regular expression."),
    Flag("logprobs", int, "N", "Add log-probabilities, with N alternatives, to --json."),
)

EngineFlags = Annotated[dict[str, Any], FlagGroup(ENGINE)]
GenerationFlags = Annotated[dict[str, Any], FlagGroup(GENERATION)]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a .gguf file.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of the text that is read, if not UTF-8 and not marked."),
]
