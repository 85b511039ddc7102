"""Safetensors: the length of a JSON header, the header, then the tensors' bytes."""

import json
from pathlib import Path, PurePosixPath

from unpad.checkpoint.dtypes import BLOCKS
from unpad.checkpoint.files import OpenFile, read_json
from unpad.checkpoint.tensors import MAX_DIMENSIONS, StoredTensor, index_tensors, make_tensor
from unpad.errors import CheckpointError, UnsupportedError
from unpad.parsing import reject_duplicate_keys

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file, or of all the shards that an index (`.json`) names."""
    if path.suffix != ".json":
        return _read_file(path)
    weight_map = _read_weight_map(path)
    shards = {name: _read_file(path.parent / name) for name in sorted(set(weight_map.values()))}
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise CheckpointError(
                f"{path.parent / shard} lacks tensor {name!r}, which {path.name} places there"
            )
    # Like transformers, keep tensors that the index omits. For a repeated name, the index decides.
    found = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return found | {name: shards[shard][name] for name, shard in weight_map.items()}


def shard_names(index: Path) -> list[str]:
    return sorted(set(_read_weight_map(index).values()))


def _read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map")
    for name, shard in weight_map.items():
        if not _is_shard_name(shard):
            raise CheckpointError(
                f"{index} places tensor {name!r:.200} in {shard!r:.200}, "
                "which is not a safetensors file inside its folder"
            )
    return weight_map


def _is_shard_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.endswith(".safetensors")
        and name.isprintable()
        and "\\" not in name
        and not name.startswith("/")
        and ".." not in PurePosixPath(name).parts
    )


def _read_file(path: Path) -> dict[str, StoredTensor]:
    file = OpenFile(path)
    file.refuse_placeholder()
    start = file.read(0, 9, "the header")
    length = int.from_bytes(start[:8], "little")
    if start[8] not in b"{ \t\r\n":
        raise CheckpointError(f"{path} is not a safetensors file")
    if length > _MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{path} is not a safetensors file: its header is over {_MAX_HEADER_BYTES:,} bytes"
        )
    if 8 + length > file.size:
        raise file.truncated("the header")
    try:
        text = file.read(8, length, "the header").decode()
        header = json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise file.damaged(f"its header is not valid JSON ({error})") from error
    if not isinstance(header, dict):
        raise file.damaged("its header is not a JSON object")
    header.pop("__metadata__", None)
    return index_tensors(file, (_tensor(file, *item, 8 + length) for item in header.items()))


def _tensor(file: OpenFile, name: str, entry: object, data_start: int) -> StoredTensor:
    subject = f"tensor {name!r:.200}"
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]}:
            valid = all(type(n) is int and 0 <= n < 1 << 64 for n in (*shape, begin, end))
        case _:
            valid = False
    if not valid or len(shape) > MAX_DIMENSIONS:
        raise file.damaged(f"{subject} has no valid dtype, shape and data_offsets")
    if dtype.lower() not in BLOCKS:
        raise UnsupportedError(f"{subject} of {file.path} has the unknown type {dtype!r:.40}")
    tensor = make_tensor(file, name, dtype.lower(), tuple(shape), data_start + begin)
    if tensor.nbytes != end - begin:
        raise file.damaged(f"{subject} needs {tensor.nbytes:,} bytes but has {end - begin:,}")
    return tensor
