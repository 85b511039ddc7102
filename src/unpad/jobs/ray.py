"""A batch job as a stage of a Ray Data pipeline, for several machines."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import repeat
from typing import Any

from unpad.config import EngineConfig
from unpad.datafiles.arrow import arrow_rows
from unpad.datafiles.rows import Location
from unpad.extras import require_extra
from unpad.frontend.preflight import download_checked
from unpad.jobs.config import JobConfig
from unpad.jobs.formats import result_columns, unused_name
from unpad.jobs.row_processor import RowProcessor
from unpad.jobs.runner import OrderedRunner
from unpad.jobs.values import as_json
from unpad.llm import LLM
from unpad.options import strings, whole_number

__all__ = ["process"]

_NUMBERS = ("confidence", "score")
_NESTED = ("outputs", "logprobs")  # only in the `result` column


def process(
    dataset: Any,
    model: str | os.PathLike[str],
    *,
    template: str | None = None,
    system: str | None = None,
    chat: bool = False,
    labels: Sequence[str] | None = None,
    images: str | Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    workers: int = 1,
    threads: int = 1,
    batch_size: int = 1024,
    **arguments: Any,
) -> Any:
    """Runs every row of a `ray.data.Dataset`, and returns it with the results as new columns.

    >>> prompts = ray.data.from_items([{"prompt": "Once upon a time"}])
    >>> process(prompts, "openai-community/gpt2", options={"max_new_tokens": 8}).take_all()

    The new columns are `text`, `finish_reason` and with beams `score`, or with labels `label` and
    `confidence`; `error`; and `result`, the JSON line that `unpad batch` would write.

    Args:
        dataset: Rows with `prompt` or `messages`, or with the columns that `template` names.
        model: As for `unpad.LLM`. A path must exist on every machine.
        template: Builds prompts from columns, as in "{subject}: {body}".
        system: A system message. It implies `chat`.
        chat: Whether to send prompts as user messages.
        labels: Classify each row as one of these, instead of generating.
        images: The columns that hold pictures. Without a template, `image` and `images` do.
        options: Options of `LLM.generate` and `LLM.chat`. A row's own take precedence.
        workers: How many Ray actors load the model.
        threads: The CPUs that each worker reserves and uses.
        batch_size: Rows that a worker finishes before it takes more.
        **arguments: Passed to `unpad.LLM`.
    """
    require_extra("ray", "a Ray Data stage", "ray", "pyarrow")
    from ray.data import ActorPoolStrategy

    listed = None if labels is None else strings("labels", labels)
    columns = (images,) if isinstance(images, str) else strings("images", images)
    config = JobConfig(template, system, chat, listed, dict(options or {}), columns)
    arguments["threads"] = threads
    # Validate on the driver, because Ray wraps a worker's errors in its own.
    _ = config.parsed_template
    _engine_config(arguments)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(os.fspath(model), arguments, config),
        batch_format="pyarrow",
        batch_size=whole_number("batch_size", batch_size, 1),
        compute=ActorPoolStrategy(size=whole_number("workers", workers, 1)),
        num_cpus=threads,
        num_gpus=int(str(arguments.get("device")).startswith("cuda")),
    )


def _engine_config(arguments: Mapping[str, Any]) -> EngineConfig:
    known = EngineConfig.__dataclass_fields__
    return EngineConfig(**{name: value for name, value in arguments.items() if name in known})


class _Stage:
    def __init__(self, model: str, arguments: dict[str, Any], config: JobConfig) -> None:
        download_checked(
            model, _engine_config(arguments), lambda it: RowProcessor(it, model, config)
        )
        self._client = LLM(model, **arguments)._client
        self._processor = RowProcessor(self._client, model, config)
        self._columns = [name for name in result_columns(config) if name not in _NESTED]

    def __call__(self, table: Any) -> Any:
        import pyarrow

        location, processor = Location("the dataset", 0, "row"), self._processor
        tasks = (processor.task(row, None) for row in arrow_rows(table, repeat(location)))
        with closing(OrderedRunner(self._client, tasks).results()) as results:
            records = [record for ready in results for record in ready]
        columns = {name: [record.get(name) for record in records] for name in self._columns}
        columns["error"] = [e["message"] if isinstance(e, dict) else e for e in columns["error"]]
        columns["result"] = list(map(as_json, records))
        for name, values in columns.items():
            # Types are stated, or a block with no error would have a column of another type.
            kind = pyarrow.float64() if name in _NUMBERS else pyarrow.string()
            column = pyarrow.array(values, kind)
            table = table.append_column(unused_name(name, table.column_names), column)
        return table
