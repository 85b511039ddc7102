"""Splits a chat's outputs and pieces into reasoning, text and tool calls."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from unpad.decoding.results import Output, Piece
from unpad.text.replies import ReplyFormat, ReplyParser


def parsed_output(output: Output, reply: ReplyFormat) -> Output:
    cut_short = output.finish_reason == "length"
    parsed = reply.parser().push(output.text, last=True, cut_short=cut_short)
    for call in parsed.tool_calls:
        del call["index"]
    return replace(
        output, text=parsed.text, reasoning=parsed.reasoning or None, tool_calls=parsed.tool_calls
    )


def has_answer(reply: ReplyFormat, output: Output) -> bool:
    parsed = parsed_output(output, reply)
    return bool(parsed.text or parsed.tool_calls)


def parsing(on_piece: Callable[[Piece], None], reply: ReplyFormat) -> Callable[[Piece], None]:
    parsers: dict[int, ReplyParser] = defaultdict(reply.parser)

    def parse(piece: Piece) -> None:
        end = piece.finish_reason
        parsed = parsers[piece.index].push(piece.text, last=bool(end), cut_short=end == "length")
        on_piece(
            replace(
                piece, text=parsed.text, reasoning=parsed.reasoning, tool_calls=parsed.tool_calls
            )
        )

    return parse
