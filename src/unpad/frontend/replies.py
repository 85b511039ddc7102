"""Gives a chat's outputs and pieces their reasoning and tool calls."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from unpad.decoding.results import Output, Piece
from unpad.text.replies import ReplyFormat, ReplyParser


def parsed_output(output: Output, form: ReplyFormat) -> Output:
    cut_short = output.finish_reason == "length"
    parts = ReplyParser(form).push(output.text, last=True, cut_short=cut_short)
    for call in parts.tool_calls:
        del call["index"]
    return replace(
        output, text=parts.text, reasoning=parts.reasoning or None, tool_calls=parts.tool_calls
    )


def has_answer(form: ReplyFormat, output: Output) -> bool:
    parsed = parsed_output(output, form)
    return bool(parsed.text or parsed.tool_calls)


def parsing(on_piece: Callable[[Piece], None], form: ReplyFormat) -> Callable[[Piece], None]:
    parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(form))

    def parse(piece: Piece) -> None:
        end = piece.finish_reason
        parts = parsers[piece.index].push(piece.text, last=bool(end), cut_short=end == "length")
        on_piece(
            replace(piece, text=parts.text, reasoning=parts.reasoning, tool_calls=parts.tool_calls)
        )

    return parse
