"""Turns an input row into requests, and their results into an output record."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unpad.config import model_name
from unpad.datafiles import BadRow, Row
from unpad.decoding.results import Classification, Output, Result
from unpad.errors import DataError, OptionError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.frontend.request import Request
from unpad.frontend.tasks import Classify, Generate
from unpad.jobs.config import JobConfig, row_id
from unpad.jobs.pictures import IMAGE_COLUMNS, read_beside
from unpad.jobs.runner import RowTask, row_error
from unpad.jobs.validate import Input
from unpad.jobs.values import is_absent

Record = dict[str, Any]
_Started = tuple[Sequence[Request[Any]], Callable[[list[Any]], Record]]

_MAX_WARNINGS = 20

logger = logging.getLogger("unpad")


class RowProcessor:
    """An error in the job's config is raised at once; an error in a row goes in its record."""

    def __init__(
        self, client: Client, model: str, config: JobConfig, source: Input | None = None
    ) -> None:
        """Rows of a dataset have no `source` file."""
        self._model, self._config = model, config
        self._in_table = source is not None and source.data.format == "csv"
        self._openai = source is not None and source.is_openai
        self._ignored: set[str] = set()
        self._read = partial(read_beside, source.data.path.parent if source else Path())
        # Under a template every column is data, and so is `image` for a model that cannot see.
        self._images = IMAGE_COLUMNS if client.inputs.vision and config.template is None else ()
        if config.images:
            client.inputs.need_vision("--image names a column of pictures")
        options = dict(config.options)
        self._client = client = client.using(options.pop("adapter", None))
        self._has_warned_of_base = "adapter" in config.options or bool(client.adapters.default)
        settings = ChatSettings.take_from(options)
        self._task = Generate.of(client, options)
        self._labels = None if config.labels is None else Classify(client, config.labels)
        if config.is_chat or config.template is not None:
            self._client.inputs.need_tokenizer("a prompt of text")
        if config.is_chat:
            trial = config.with_system([{"role": "user", "content": "Hi"}])
            client.inputs.tokenize(Chat(trial, settings))

    def task(self, item: Row | BadRow, number: int | None) -> RowTask[Record]:
        """`number` is the row's index in a file, from 0. A row of a dataset has none."""
        is_openai = self._config.is_openai(item, self._openai)
        head = record_head(item, number, is_openai)
        place = "" if number is None else f"{item.place}: "
        fail = partial(_failed_request if is_openai else _failed, head, place)
        try:
            if isinstance(item, BadRow):
                raise DataError(item.cause)
            requests, describe = (
                self._request(item, head["id"]) if is_openai else self._prompt(item)
            )
        except BaseException as error:
            record = fail(row_error(error))
            return RowTask((), lambda _: record)
        return RowTask(
            requests,
            lambda it: fail(it) if isinstance(it, UnpadError) else head | describe(it),
            again=partial(self.task, item, number),
        )

    def _prompt(self, row: Row) -> _Started:
        client, config = self._client_for(row), self._config
        own = config.row_options(row, in_table=self._in_table)
        options = {**config.options, **own}
        options.pop("adapter", None)
        settings = ChatSettings.take_from(options)
        given = config.prompt(row, in_table=self._in_table, images=self._images)
        prompt = settings.apply_to(given, self._read)
        if self._labels:
            return [client.prepare(prompt, self._labels)], lambda results: self._labelled(*results)
        task = Generate.of(client, options) if own else self._task
        return [client.prepare(prompt, task)], lambda results: _generated(*results)

    def _client_for(self, row: Row) -> Client:
        """Unless adapters are loaded by name, a column called `adapter` is the user's data."""
        if not self._client.adapters.names:
            return self._client
        if not is_absent(name := row.get("adapter"), in_table=True):
            return self._client.using(name.strip() if isinstance(name, str) else str(name))
        if not self._has_warned_of_base:
            self._has_warned_of_base = True
            logger.warning("rows that name no adapter, under `adapter`, get the base model")
        return self._client

    def _model_for(self, body: object) -> tuple[Client, str]:
        """As on a server: among adapters, a request's `model` must be one of them or their base."""
        name = body.get("model") if isinstance(body, Mapping) else None
        if self._client.adapters.names and name not in (
            None,
            "",
            self._model,
            model_name(self._model),
        ):
            return self._client.using(name), str(name)
        return self._client, self._model

    def _labelled(self, result: Classification) -> Record:
        tokenizer = self._client.inputs.need_tokenizer("a label")
        return {
            "text": result.label,
            "token_ids": tokenizer.encode_plain([result.label])[0],
            "finish_reason": "stop",
            **vars(result),
            "usage": vars(result.usage),
        }

    def _request(self, row: Row, request_id: str | None) -> _Started:
        from unpad.protocols.errors import RequestError
        from unpad.protocols.openai.endpoints import ENDPOINTS  # pydantic is slow to import
        from unpad.protocols.openai.other_servers import with_own_fields

        if self._config.system is not None or self._labels:
            raise OptionError("a system message and labels do not apply to an OpenAI request")
        method, body = row.fields.get("method"), row.fields.get("body")
        if method is not None and str(method).upper() != "POST":
            raise OptionError(f"method must be POST, not {method!r:.60}")
        if isinstance(body, Mapping):  # OpenAI's `logprobs` differs from the flag's
            defaults = {
                k: v for k, v in self._config.options.items() if k not in ("logprobs", "adapter")
            }
            body = defaults | with_own_fields(dict(body))
        if (url := str(row.fields.get("url"))) not in ENDPOINTS:
            message = f"url must be {' or '.join(ENDPOINTS)}, not {url!r:.60}"
            raise RequestError(message, "url", status=404)
        endpoint = ENDPOINTS[url](*self._model_for(body), may_stream=False)
        requests = endpoint.parse(body)
        for name in endpoint.ignored:
            if name not in self._ignored and len(self._ignored) < _MAX_WARNINGS:
                self._ignored.add(name)
                logger.warning(f"the field {name!r:.60} of a request is unknown, and ignored")
        return requests, lambda results: {
            "response": {
                "status_code": 200,
                "request_id": request_id,
                "body": endpoint.response(results),
            },
            "error": None,
        }


def record_head(item: Row | BadRow, number: int | None, is_openai: bool) -> Record:
    """The fields that identify the record's row."""
    if not is_openai:
        return {"id": row_id(item, number)}
    custom_id = item.fields.get("custom_id") if isinstance(item, Row) else None
    return {"id": f"batch_req_{custom_id if number is None else number}", "custom_id": custom_id}


def _generated(result: Result) -> Record:
    record = _output(result.outputs[0])
    if len(result.outputs) > 1:
        record["outputs"] = list(map(_output, result.outputs))
    return record | {"usage": vars(result.usage)}


def _output(output: Output) -> Record:
    return {k: v for k, v in vars(output).items() if v is not None and (v or k != "tool_calls")}


def _failed(head: Record, place: str, error: UnpadError) -> Record:
    return head | {"error": place + str(error).removeprefix(place)}


def _failed_request(head: Record, place: str, error: UnpadError) -> Record:
    from unpad.protocols.errors import error_response

    described = error_response(error)[1]["error"]
    code = described["code"] or described["type"]
    return head | {"response": None, "error": {"code": code, "message": f"{place}{error}"}}
