"""The output folder: a checkpoint that always loads, and what it takes to resume.

The optimiser's state goes into a file named for its step. The weights, which record their step,
then replace the old ones in one rename, so a crash at any point leaves a matching pair. A run that
saves both an adapter and a merged model renames the model last, and resumes from the model's step.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from unpad.checkpoint import layout
from unpad.checkpoint.files import read_json
from unpad.errors import CheckpointError, OptionError
from unpad.training.weight_files import LazyTensor, write_safetensors

FORMAT_VERSION = 1
_DATA_VERSION = 3  # how rows become tokens; release 0.1.0 recorded none
_ARITHMETIC_VERSION = 2  # how a step is computed, to the bit; runs of version 1 recorded none
WEIGHTS, RECORD, METRICS, PLOT = "model.safetensors", layout.RUN_RECORD, "metrics.jsonl", "loss.png"
ADAPTER, ADAPTER_WEIGHTS = layout.RUN_ADAPTER, f"{layout.RUN_ADAPTER}/{layout.ADAPTER_WEIGHTS}"

_PARTIAL = ".partial"  # a folder for files that are still being written
_STATES = "resume"
_TEXT_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
)  # fmt: skip
# What a new run deletes. The weights go first, so that a crash never leaves them with a new config.
_REPLACED = (
    *(WEIGHTS, ADAPTER_WEIGHTS, "model.safetensors.index.json", RECORD, METRICS, PLOT),
    *("config.json", *_TEXT_FILES),
    *(f"{ADAPTER}/{name}" for name in (layout.ADAPTER_CONFIG, *_TEXT_FILES)),
)


class CheckpointWriter:
    def __init__(self, path: Path, *, adapter_only: bool = False) -> None:
        self.path = path
        self._last = ADAPTER_WEIGHTS if adapter_only else WEIGHTS  # its rename completes a save
        self._lock: int | None = None
        self._created = datetime.now()

    def check(self, *, resume: bool, overwrite: bool) -> None:
        """Raises if the folder may not be used. Changes nothing, so it can precede slow work."""
        with self._writing():
            if not self.path.exists():
                return
            if not self.path.is_dir():
                raise OptionError(f"--out {self.path} is a file, not a folder")
            has_run = (self.path / RECORD).exists()
            empty = set(os.listdir(self.path)) <= {_PARTIAL}
            if not (empty or overwrite or (resume and has_run)):
                hint = "--resume to go on with its run, " if has_run else ""
                what = "holds no run to resume" if resume else "is not empty"
                raise OptionError(
                    f"{self.path} {what}; use {hint}another --out, "
                    "or --overwrite to replace the checkpoint in it"
                )

    def start_time(self, *, resume: bool) -> datetime:
        """When the run began. Release 0.1.0 recorded no time, but wrote its record only then."""
        if not resume or not (record := self._record()):
            return self._created
        with suppress(ValueError):
            return datetime.fromisoformat(str(record.get("started")))
        return datetime.fromtimestamp((self.path / RECORD).stat().st_mtime)

    def legacy_run(self) -> Mapping[str, Any] | None:
        """What a resumed run must repeat, if release 0.1.0 began the run in this folder."""
        record = self._record()
        run = record.get("run")
        return run if isinstance(run, dict) and "data_version" not in record else None

    def merges_system(self) -> bool:
        """Whether the run in this folder began when later system messages moved to the front."""
        record = self._record()
        return bool(record) and record.get("data_version") in (None, 2)

    def legacy_arithmetic(self) -> bool:
        """Whether the run in this folder began without prefix trees and fused kernels."""
        record = self._record()
        return bool(record) and "arithmetic_version" not in record

    def start(
        self, run: Mapping[str, Any], files: Mapping[str, bytes], *, resume: bool, overwrite: bool
    ) -> int:
        """Returns how many steps are already done. `run` is what a resumed run must repeat."""
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self.check(resume=resume, overwrite=overwrite)
            shutil.rmtree(self.path / _PARTIAL, ignore_errors=True)
            if resume and (self.path / RECORD).exists():
                self._require_same_run(run)
            else:
                for name in _REPLACED:
                    (self.path / name).unlink(missing_ok=True)
                for name in (f"{ADAPTER}/additional_chat_templates", ADAPTER):
                    with suppress(OSError):  # it may hold the user's files
                        (self.path / name).rmdir()
                self._remove_states()
                record = {
                    "format_version": FORMAT_VERSION,
                    "data_version": _DATA_VERSION,
                    "arithmetic_version": _ARITHMETIC_VERSION,
                    "started": self._created.isoformat(),
                    "run": run,
                }
                self.write(RECORD, (json.dumps(record, indent=2) + "\n").encode())
            step = self._saved_step()
            for name, content in files.items() if step == 0 else ():
                self.write(name, content)
            return step

    def close(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.path / _PARTIAL, ignore_errors=True)
            os.close(self._lock)
            self._lock = None

    def save(
        self, step: int, weights: Mapping[str, Mapping[str, LazyTensor]], state: dict[str, Tensor]
    ) -> None:
        """`weights` is by file. `state` is the optimiser's, and is empty after the last step."""
        metadata = {"format": "pt", "unpad_format_version": str(FORMAT_VERSION), "step": str(step)}
        names = sorted(weights, key=lambda name: name == self._last)
        writes = {name: partial(write_safetensors, weights[name], metadata) for name in names}
        if state:
            writes = {_state_name(step): partial(save_file, state, metadata=metadata)} | writes
        with self._writing():
            with (self.path / METRICS).open("ab") as metrics:
                os.fsync(metrics.fileno())
            self._replace(writes)
            self._remove_states(keep=_state_name(step))

    def name_dtype(self, dtype: str) -> None:
        """In config.json, since a resumed run may save in another type than it began with."""
        config = read_json(self.path / "config.json")
        if config.get("dtype") != dtype:
            text = json.dumps(config | {"dtype": dtype}, indent=2) + "\n"
            self.write("config.json", text.encode())

    @contextmanager
    def saved_tensors(self, step: int) -> Iterator[Callable[[str], Tensor]]:
        with ExitStack() as stack:
            files = [stack.enter_context(self._open(n)) for n in (self._last, _state_name(step))]
            owners = {name: file for file in files for name in file.keys()}  # noqa: SIM118

            def read(name: str) -> Tensor:
                if name not in owners:
                    raise CheckpointError(f"cannot resume: {self.path} lacks the tensor {name}")
                tensor: Tensor = owners[name].get_tensor(name)
                return tensor

            yield read

    def log(self, entry: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def history(self) -> Iterator[dict[str, Any]]:
        with self._writing(), suppress(FileNotFoundError), (self.path / METRICS).open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):  # a crash can leave half a line
                    entry = json.loads(line)
                    if isinstance(entry, dict) and "step" in entry and _is_numeric(entry):
                        yield entry

    def rewind(self, step: int) -> None:
        """Deletes the metrics that a run from this step will write again."""
        kept = (e for e in self.history() if e["step"] < step + ("loss" in e))
        self.write(METRICS, "".join(json.dumps(entry) + "\n" for entry in kept).encode())

    def write(self, name: str, content: bytes) -> None:
        with self._writing():
            self._replace({name: lambda path: path.write_bytes(content)})

    def _replace(self, writes: Mapping[str, Callable[[Path], object]]) -> None:
        """Writes all the files, and only then renames them, in order."""
        staged = {name: self.path / _PARTIAL / Path(name).name for name in writes}
        for name, path in staged.items():
            path.parent.mkdir(exist_ok=True)
            writes[name](path)
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
            _fsync(path)
        for name, path in staged.items():
            target = self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
            _fsync(target.parent)

    def _take_lock(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise OptionError(f"another run is writing to {self.path}") from None
        except OSError:
            pass  # some network file systems have no locks
        self._lock = descriptor

    def _record(self) -> Mapping[str, Any]:
        with self._writing():
            return read_json(self.path / RECORD) if (self.path / RECORD).exists() else {}

    def _require_same_run(self, run: Mapping[str, Any]) -> None:
        record = read_json(self.path / RECORD)
        self._check_version(record.get("format_version"), RECORD)
        saved = record["run"] if isinstance(record.get("run"), dict) else {}
        changes = []
        for name, value in run.items():
            if saved.get(name) != value:
                was = "not given" if saved.get(name) is None else saved[name]
                changes.append(f"{name} was {was}" if name.startswith("--") else f"{name} changed")
        if changes:
            raise OptionError(f"cannot resume the run in {self.path}: {'; '.join(changes)}")

    def _saved_step(self) -> int:
        if not (path := self.path / self._last).exists():
            return 0
        with self._open(self._last) as file:
            step = file.metadata().get("step", "")
        if not step.isdecimal() or len(step) > 18:
            raise CheckpointError(f"cannot resume: {path} does not name its step")
        return int(step)

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            file: Any = safe_open(self.path / name, "pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot resume from {self.path / name}: {error}") from None
        with file:
            self._check_version((file.metadata() or {}).get("unpad_format_version"), name)
            yield file

    def _check_version(self, version: object, name: str) -> None:
        if str(version) != str(FORMAT_VERSION):
            raise CheckpointError(
                f"cannot resume: {self.path / name} has format version {version}, "
                f"and this unpad reads version {FORMAT_VERSION}"
            )

    def _remove_states(self, keep: str = "") -> None:
        for path in (self.path / _STATES).glob("step-*.safetensors"):
            if path != self.path / keep:
                path.unlink()
        with suppress(OSError):
            (self.path / _STATES).rmdir()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CheckpointError(f"cannot write to {self.path}: {cause}") from None


def _is_numeric(entry: Mapping[str, Any]) -> bool:
    return all(type(value) in (int, float) and abs(value) < 1e300 for value in entry.values())


def _state_name(step: int) -> str:
    return f"{_STATES}/step-{step}.safetensors"


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


Folder = CheckpointWriter  # the name that tests/released imports
