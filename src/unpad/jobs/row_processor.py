"""Turns a row into work for the engine, and what comes of it into a record."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from unpad.datafiles import BadRow, Row
from unpad.decoding.results import Classification, Output, Result
from unpad.errors import DataError, OptionError, UnpadError
from unpad.frontend.client import Job
from unpad.frontend.prompts import ChatSettings
from unpad.jobs.config import JobConfig, row_id
from unpad.jobs.runner import RowTask
from unpad.llm import LLM, machinery

Record = dict[str, Any]
_Started = tuple[Sequence[Job[Any]], Callable[[], Record]]

_MOST_WARNINGS = 20

logger = logging.getLogger("unpad")


class RowProcessor:
    """What is wrong with the recipe raises here; what is wrong with a row goes in its record."""

    def __init__(
        self, llm: LLM, model: str, recipe: JobConfig, *, cells: bool = False, openai: bool = False
    ) -> None:
        """`cells`: the rows are a table's. `openai`: they come from a file of requests."""
        self._llm, self._model, self._recipe = llm, model, recipe
        self._cells, self._openai = cells, openai
        self._maker, self.engine = machinery(llm)
        self._ignored: set[str] = set()
        options = dict(recipe.options)
        settings = ChatSettings.take_from(options)
        self._task = self._maker.task(options)
        self._labels = None if recipe.labels is None else self._maker.labels(recipe.labels)
        if recipe.chats or recipe.template is not None:
            self._maker.prompts.need_tokenizer("a prompt of text")
        if recipe.chats:
            trial = recipe.with_system([{"role": "user", "content": "Hi"}])
            self._maker.prompts.read_chat(trial, settings)

    def work(self, item: Row | BadRow, number: int | None) -> RowTask[Record]:
        """`number` is the row's place in a file, from 0. A row of a dataset has none."""
        is_request = self._recipe.is_request(item, self._openai)
        head = record_head(item, number, is_request)
        place = "" if number is None else f"{item.place}: "
        fail = partial(_failed_request if is_request else _failed, head, place)
        try:
            jobs, describe = self._start(item, head, is_request)
        except UnpadError as error:
            record = fail(error)
            return RowTask((), lambda _: record)
        requests = [job.request for job in jobs if job.needs_engine]
        return RowTask(requests, lambda error: fail(error) if error else head | describe())

    def _start(self, item: Row | BadRow, head: Record, is_request: bool) -> _Started:
        if isinstance(item, BadRow):
            raise DataError(item.cause)
        try:
            return self._request(item, head["id"]) if is_request else self._prompt(item)
        except (UnpadError, MemoryError):
            raise
        except Exception as error:  # this row would otherwise stop every run at the same place
            raise DataError(f"the row cannot be used: {error!r:.200}") from error

    def _prompt(self, row: Row) -> _Started:
        maker, recipe = self._maker, self._recipe
        own = recipe.own_options(row, cells=self._cells)
        options = {**recipe.options, **own}
        settings = ChatSettings.take_from(options)
        prompt = maker.prompts.read_either(recipe.prompt(row, cells=self._cells), settings)
        if self._labels:
            scoring = maker.classify(prompt, *self._labels)
            return [scoring], lambda: self._labelled(scoring.result())
        job = maker.generate(prompt, maker.task(options) if own else self._task)
        return [job], lambda: _generated(job.result())

    def _labelled(self, result: Classification) -> Record:
        tokenizer = self._maker.prompts.need_tokenizer("a label")
        return {
            "text": result.label,
            "token_ids": tokenizer.encode_plain([result.label])[0],
            "finish_reason": "stop",
            **_as_dict(result),
            "usage": _as_dict(result.usage),
        }

    def _request(self, row: Row, request_id: str | None) -> _Started:
        from unpad.server.exchange import Exchange

        if self._recipe.system is not None or self._labels:
            raise OptionError("a system message and labels do not apply to an OpenAI request")
        method, body = row.fields.get("method"), row.fields.get("body")
        if method is not None and str(method).upper() != "POST":
            raise OptionError(f"method must be POST, not {method!r:.60}")
        if isinstance(body, Mapping):  # OpenAI's logprobs has another meaning than ours
            defaults = {k: v for k, v in self._recipe.options.items() if k != "logprobs"}
            body = defaults | {name: value for name, value in body.items() if value is not None}
        exchange = Exchange(self._llm, str(row.fields.get("url")), body, self._model)
        for name in exchange.asked.ignored:
            if name not in self._ignored and len(self._ignored) < _MOST_WARNINGS:
                self._ignored.add(name)
                logger.warning(f"the field {name!r:.60} of a request is unknown, and ignored")
        return exchange.jobs, lambda: {
            "response": {"status_code": 200, "request_id": request_id, "body": exchange.response()},
            "error": None,
        }


def record_head(item: Row | BadRow, number: int | None, is_request: bool) -> Record:
    """The fields that tell whose record it is."""
    if not is_request:
        return {"id": row_id(item, number)}
    custom_id = item.fields.get("custom_id") if isinstance(item, Row) else None
    return {"id": f"batch_req_{custom_id if number is None else number}", "custom_id": custom_id}


def _generated(result: Result) -> Record:
    record = _output(result.outputs[0])
    if len(result.outputs) > 1:
        record["outputs"] = list(map(_output, result.outputs))
    return record | {"usage": _as_dict(result.usage)}


def _output(output: Output) -> Record:
    applying = _as_dict(output).items()
    return {k: v for k, v in applying if v is not None and (v or k != "tool_calls")}


def _as_dict(value: Any) -> Record:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _failed(head: Record, place: str, error: UnpadError) -> Record:
    return head | {"error": place + str(error).removeprefix(place)}


def _failed_request(head: Record, place: str, error: UnpadError) -> Record:
    from unpad.server.errors import error_response

    status, body = error_response(error)
    code = body["error"]["code"] or body["error"]["type"]
    return head | {
        "response": {"status_code": status, "request_id": head["id"], "body": body},
        "error": {"code": code, "message": f"{place}{error}"},
    }
