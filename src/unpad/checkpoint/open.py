"""Opens a checkpoint by its hub id or path."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from unpad.checkpoint import gguf, layout
from unpad.checkpoint.defaults import folder_defaults, gguf_defaults
from unpad.checkpoint.files import read_json
from unpad.checkpoint.headers import HeadersOnly
from unpad.checkpoint.safetensors import read_safetensors
from unpad.checkpoint.tensors import StoredTensor
from unpad.errors import CheckpointError, OptionError, UnpadError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".json", ".safetensors", *layout.PICKLE_SUFFIXES)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for messages
    format: Literal["safetensors", "gguf", "adapter"]  # peft.py reads the last
    path: Path  # the folder, or the .gguf file
    config: Mapping[str, Any] = field(repr=False)  # config.json, or the GGUF metadata
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    generation_defaults: Mapping[str, Any]
    headers_only: bool = False  # not downloaded: the tensors have shapes and types, but no values
    repo: str | None = None  # the hub id that it came from
    origin: str | None = None  # of an mmproj file on the hub: its commit and name
    base_quant: str | None = None  # of an adapter: how its base model was quantised in training
    # Downloads it now, if that was left until a tensor is read.
    fetch: Callable[[], object] = field(default=lambda: None, repr=False, compare=False)


Opener = Callable[..., Checkpoint]  # called as open_checkpoint is, with a source and `weights`


def open_checkpoint(
    source: str | os.PathLike[str],
    *,
    weights: bool = True,
    headers_dir: Path | HeadersOnly | None = None,
) -> Checkpoint:
    """Open a hub id, "hub-id:Q8_0", a folder or a GGUF file. Only headers are read.

    With `weights=False`, only the configuration and tokenizer are needed, and `source` may be a
    config.json; `tensors` is then empty unless all the weights happen to be there. With a folder
    as `headers_dir`, only a hub model's headers are downloaded, unless it is cached.
    """
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise OptionError(f"a model is a hub id, a folder or a .gguf file, not {source!r:.60}")
    headers = HeadersOnly(headers_dir) if isinstance(headers_dir, Path) else headers_dir
    try:
        return _open(name, weights, isinstance(source, str), headers)
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot open {name!r:.300}: {error}") from error


def needs_download(source: object, *, weights: bool = True) -> bool:
    """Whether `source` names a hub model that is not cached. Does not use the network."""
    if not isinstance(source, str) or "\0" in source:
        return False
    location, tag = _split_tag(source)
    if not _is_hub_id(location):
        return False
    path = _local_path(location)
    if os.path.isdir(path) or (tag is None and os.path.exists(path)):
        return False

    from unpad.checkpoint import hub

    try:
        return not hub.is_cached(location, tag, weights)
    except OSError:  # open_checkpoint reports it
        return False


def read_config(path: Path) -> dict[str, Any]:
    """A config.json, with the quantisation settings that are in a file beside it."""
    config = read_json(path)
    own = config.get("quantization_config") or {}
    for name, method in zip(layout.QUANTISATION_FILES, ("gptq", "awq", "modelopt"), strict=True):
        is_wanted = isinstance(own, dict) and own.get("quant_method", method) == method
        if is_wanted and (beside := path.with_name(name)).is_file():
            values = read_json(beside)
            if isinstance(values.get("quantization"), dict):
                values = values["quantization"]
            if values.keys() & {"bits", "w_bit", "quant_algo"}:
                return config | {"quantization_config": {"quant_method": method} | values | own}
    return config


def adapter_hint(name: str, folder: Path) -> str:
    """Ends a message. Trainers put each checkpoint, and PEFT each named adapter, in a subfolder."""
    inside = sorted(path.parent.name for path in folder.glob(f"*/{layout.ADAPTER_CONFIG}"))
    paths = " or ".join(os.path.join(name, it) for it in inside[-3:])
    return f". Did you mean {paths}?" if inside else ""


def _split_tag(name: str) -> tuple[str, str | None]:
    if ":" not in name or os.path.exists(os.path.expanduser(name)):
        return name, None
    location, _, tag = name.rpartition(":")
    return location, tag


def _is_hub_id(location: str) -> bool:
    return bool(_HUB_ID.fullmatch(location)) and not location.lower().endswith(_FILE_SUFFIXES)


def _open(name: str, weights: bool, may_be_on_hub: bool, headers: HeadersOnly | None) -> Checkpoint:
    location, tag = _split_tag(name)
    path = _local_path(location)
    if location and path.is_dir():
        return _open_folder(name, location, tag, weights)
    if tag is None and path.exists():
        return _open_file(name, path, weights)
    if not (may_be_on_hub and _is_hub_id(location)):
        raise CheckpointError(_no_such_path(name))

    from unpad.checkpoint import hub

    try:
        path = hub.fetch(location, tag, weights, headers)
    except hub.NotFetchedError as error:
        if path.parent.is_dir():  # "models/smol" beside a folder "models" was meant as a path
            raise CheckpointError(_no_such_path(name)) from error
        raise CheckpointError(f"{name} is not a local file or folder, and {error}") from error
    checkpoint = (_open_safetensors if path.is_dir() else _open_gguf)(name, path, weights)
    headers_only = bool(headers and path.is_relative_to(headers.folder))
    return replace(checkpoint, headers_only=headers_only, repo=location)


def _local_path(name: str) -> Path:
    # Symlinks are not resolved: in the hub's cache, a file's siblings are beside the link.
    return Path(os.path.expanduser(name)).absolute()


def _no_such_path(name: str) -> str:
    import difflib

    path = _local_path(name)
    message = f"no such file or folder: {name}"
    if path.is_symlink():
        return f"{name} is a link to {os.readlink(path)}, which does not exist"
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    if close := difflib.get_close_matches(path.name, siblings, 1):
        return f"{message}. Did you mean {os.path.join(os.path.dirname(name), close[0])}?"
    if "://" in name or "/" not in name:
        return f"{message} (a model to download is written owner/name)"
    return message


def _open_file(name: str, path: Path, weights: bool) -> Checkpoint:
    suffix = path.suffix.lower()
    if suffix in (".json", ".safetensors"):
        if weights or suffix != ".json":
            raise CheckpointError(f"{name} is only a part of a checkpoint: name its folder instead")
        config = read_json(path)
        defaults = folder_defaults(path, config)
        return Checkpoint(name, "safetensors", path.parent, config, {}, defaults)
    if suffix in layout.PICKLE_SUFFIXES and path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise layout.pickle_error(f"{name} looks like pickled weights")
    return _open_gguf(name, path, weights)


def _open_folder(name: str, location: str, tag: str | None, weights: bool) -> Checkpoint:
    folder = _local_path(location)
    files = os.listdir(folder)
    if tag is None and layout.is_adapter(files):
        return _open_safetensors(name, folder, weights)
    if tag is None and layout.is_adapter_run(files):
        return _open_adapter_run(name, folder, weights)
    if tag is not None:  # large quantisations each come in a folder of their own
        files += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    if chosen := layout.choose_gguf(location, files, tag, weights):
        return _open_gguf(name, folder / chosen, weights)
    return _open_safetensors(name, folder, weights)


def _open_adapter_run(name: str, folder: Path, weights: bool) -> Checkpoint:
    inner = os.path.join(name, layout.RUN_ADAPTER)
    adapter = _open_safetensors(inner, folder / layout.RUN_ADAPTER, weights)
    run = read_json(folder / layout.RUN_RECORD).get("run")
    return replace(adapter, base_quant=run.get("--quant") if isinstance(run, dict) else None)


def _open_safetensors(name: str, folder: Path, weights: bool) -> Checkpoint:
    files = os.listdir(folder)
    config_path = folder / "config.json"
    config = read_config(config_path) if "config.json" in files else {}
    if layout.is_adapter(files):
        return Checkpoint(name, "adapter", folder, config, {}, folder_defaults(config_path, config))
    lacks_config = "config.json" not in files and (weights or not layout.side_files(files))
    if lacks_config and (hint := adapter_hint(name, folder)):
        raise CheckpointError(f"{name} holds no model{hint}")
    if weights:
        layout.refuse_remote_code(name, config)
    tensors = _tensors(
        lambda: read_safetensors(folder / layout.choose_safetensors(name, files)), weights
    )
    if lacks_config:
        raise CheckpointError(f"{name} has no config.json")
    defaults = folder_defaults(config_path, config)
    return Checkpoint(name, "safetensors", folder, config, tensors, defaults)


def _open_gguf(name: str, path: Path, weights: bool) -> Checkpoint:
    header = gguf.read_header(path)
    if header.integer("split.no", 0) > 0:  # only the first part has the metadata
        path = path.with_name(gguf.split_names(path.name)[0])
        header = gguf.read_header(path)
    tensors = _tensors(lambda: gguf.read_tensors(header), weights)
    defaults = gguf_defaults(path, header.metadata)
    return Checkpoint(name, "gguf", path, header.metadata, tensors, defaults)


def _tensors(read: Callable[[], dict[str, StoredTensor]], needed: bool) -> dict[str, StoredTensor]:
    try:
        return read()
    except UnpadError:
        if needed:
            raise
        return {}
