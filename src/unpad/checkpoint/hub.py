"""Checkpoints on the Hugging Face Hub, kept in the cache that all of its clients share.

A cached checkpoint opens without the network, and without `huggingface_hub`, whose import alone
takes longer than opening it. To know that nothing is missing from the cache, the list of each
commit's files is kept there too.
"""

import contextlib
import errno
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from unpad.checkpoint import gguf, layout
from unpad.checkpoint.files import OpenFile, read_json
from unpad.checkpoint.gguf import split_names
from unpad.checkpoint.headers import HeadersOnly, NoHeadersError, write_header
from unpad.checkpoint.safetensors import shard_names
from unpad.errors import CheckpointError, UnpadError
from unpad.sizes import show_bytes

_LISTING_VERSION = 1
_HEADERS_FOLDER = (
    "headers-1"  # each file there is the start of a GGUF file, up to its tensors' data
)
_TIMEOUT_SECONDS = 30.0
_TIMEOUT_WITH_CACHE_SECONDS = 3.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class NotFetchedError(CheckpointError):
    """The hub has no such repository, or could not be asked."""


def is_cached(repo: str, tag: str | None, weights: bool) -> bool:
    return _find_cached(repo, tag, weights)[0] is not None


def fetch(repo: str, tag: str | None, weights: bool, headers: HeadersOnly | None = None) -> Path:
    """The cached folder or GGUF file, downloaded as far as necessary.

    With `headers`, a checkpoint that is not cached has only its headers fetched, into that folder.
    """
    fallback, is_complete = _find_cached(repo, tag, weights)
    if fallback and (is_complete or headers):
        return fallback
    repo_dir = _repo_folder(repo)
    try:
        commit, sizes = _list(repo, _TIMEOUT_WITH_CACHE_SECONDS if fallback else _TIMEOUT_SECONDS)
        snapshot = repo_dir / "snapshots" / commit

        def download(names: Collection[str]) -> None:
            if absent := [name for name in names if name not in sizes]:
                raise CheckpointError(f"{repo} is incomplete: it lacks {absent[0]}")
            missing = [name for name in names if not (snapshot / name).is_file()]
            if not headers:
                _require_disk_space(repo, sum(sizes[name] for name in missing))
            for name in missing:
                if headers and (_is_weights(name) or not headers.caches_side_files):
                    _download_header(repo, commit, name, sizes[name], headers.folder / name)
                else:
                    _download(repo, commit, name, sizes[name])
            for name in names:
                if headers and not (link := headers.folder / name).exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(snapshot / name)

        folder = headers.folder if headers else snapshot
        path = _resolve(repo, folder, sizes, tag, weights, download, headers)
    except CheckpointError:
        if fallback:
            return fallback
        raise
    if headers:
        return path
    with contextlib.suppress(OSError):  # a read-only cache still works
        record = {"format_version": _LISTING_VERSION, "files": sorted(sizes)}
        _write_atomically(repo_dir / "unpad" / f"{commit}.json", json.dumps(record).encode())
        _write_atomically(repo_dir / "refs" / "main", commit.encode())
    return path


def listing(repo: str, fetched: Path) -> tuple[str, Collection[str]]:
    """The commit of a file that `fetch` returned, and all the files of that commit."""
    snapshots = _repo_folder(repo) / "snapshots"
    if not fetched.is_relative_to(snapshots):  # only its header was fetched
        return _list(repo, _TIMEOUT_SECONDS)
    commit = fetched.relative_to(snapshots).parts[0]
    return commit, _cached_listing(snapshots.parent, commit) or _present(snapshots / commit)


class LateFile:
    """A GGUF file that is downloaded when it is first read. Until then its header is cached."""

    def __init__(self, repo: str, commit: str, name: str) -> None:
        self._source = repo, commit, name
        self.path = _repo_folder(repo) / "snapshots" / commit / name
        self._file: OpenFile | None = None
        self._size = 0  # of its tensors
        self._lock = threading.Lock()

    def header(self) -> gguf.Header:
        repo, commit, name = self._source
        kept = _repo_folder(repo) / "unpad" / _HEADERS_FOLDER / commit / name
        try:
            header = gguf.read_header(kept)
            tensors = gguf.list_tensors(header)
        except UnpadError:
            _list(repo, _TIMEOUT_WITH_CACHE_SECONDS)  # gives up soon if the hub is out of reach
            with TemporaryDirectory(prefix="unpad-headers-") as folder:
                _download_header(repo, commit, name, 0, Path(folder) / "header.gguf")
                header = gguf.read_header(Path(folder) / "header.gguf")
            tensors = list(gguf.read_tensor_table(header).values())
            end = min((tensor.offset for tensor in tensors), default=0)
            with contextlib.suppress(OSError):  # a read-only cache still works
                _write_atomically(kept, bytes(header.file.read(0, end, "the header")))
        self._size = sum(tensor.nbytes for tensor in tensors)
        return header

    def fetch(self) -> OpenFile:
        with self._lock:
            if not (self._file or self.path.is_file()):
                _require_disk_space(self._source[0], self._size)
                _download(*self._source, self._size)
            self._file = self._file or OpenFile(self.path)
            return self._file

    def read_into(self, target: memoryview, offset: int, what: str) -> None:
        self.fetch().read_into(target, offset, what)


def _find_cached(repo: str, tag: str | None, weights: bool) -> tuple[Path | None, bool]:
    """A usable cached copy, and whether the hub is known to have nothing more for it."""
    repo_dir = _repo_folder(repo)
    if not (commit := _cached_commit(repo_dir)):
        return None, False
    snapshot = repo_dir / "snapshots" / commit
    listing = _cached_listing(repo_dir, commit)
    present = _present(snapshot)
    lacking: set[str] = set()

    def require(names: Collection[str]) -> None:
        lacking.update(set(names) - present)
        # Other clients and earlier versions leave these files out.
        optional = *layout.MISTRAL_TOKENIZERS, *layout.QUANTISATION_FILES, *layout.PROCESSOR_FILES
        if not lacking.issubset([*optional, *layout.encoder_files(lacking)]):
            raise CheckpointError(f"{repo} is not fully cached")

    try:
        path = _resolve(repo, snapshot, listing or present, tag, weights, require)
    except UnpadError:  # it may be out of date, so the caller asks the hub before raising one
        return None, False
    return path, bool(listing) and not lacking


def _present(snapshot: Path) -> set[str]:
    return {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}


def _resolve(
    repo: str,
    snapshot: Path,
    files: Collection[str],
    tag: str | None,
    weights: bool,
    ensure: Callable[[Collection[str]], None],
    headers: HeadersOnly | None = None,
) -> Path:
    """Calls `ensure` on the needed files, small ones first, to refuse before a long download."""
    if tag is None and layout.is_adapter(files):
        ensure([layout.ADAPTER_CONFIG, *layout.side_files(files)])
        ensure([layout.choose_adapter_weights(repo, files)] if weights else [])
        return snapshot
    if chosen := layout.choose_gguf(repo, files, tag, weights):
        ensure(split_names(chosen) if weights else [chosen])
        return snapshot / chosen
    side_files = [*layout.side_files(files), *layout.mistral_tokenizer(files)]
    side_files += layout.encoder_files(files)
    if weights and "config.json" in files:
        ensure(["config.json"])
        layout.refuse_remote_code(repo, read_json(snapshot / "config.json"))
    entry = layout.choose_safetensors(repo, files) if weights else None
    if "config.json" not in files and (weights or not side_files):
        raise CheckpointError(f"{repo} has no config.json")
    ensure([name for name in layout.QUANTISATION_FILES if name in files])
    if entry and headers:
        headers.check_config(snapshot / "config.json")
    ensure(side_files)
    if entry and layout.has_vision(read_json(snapshot / "config.json")):
        ensure([name for name in layout.PROCESSOR_FILES if name in files])
    if entry:
        ensure([entry])
        if entry.endswith(".json"):
            ensure(shard_names(snapshot / entry))
    return snapshot


def _cache_folder() -> Path:
    home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()


def _repo_folder(repo: str) -> Path:
    return _cache_folder() / f"models--{repo.replace('/', '--')}"


def _require_disk_space(repo: str, needed: int) -> None:
    import shutil

    folder = _repo_folder(repo)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    # An interrupted download goes on from its partial file.
    needed -= sum(path.stat().st_size for path in folder.glob("blobs/*.incomplete"))
    if 0 < free < needed:  # some network file systems report no size at all
        raise CheckpointError(
            f"{repo} needs {show_bytes(needed)} in {_cache_folder()}, where {show_bytes(free)} "
            "are free. HF_HUB_CACHE can name another folder"
        )


def _is_weights(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".gguf"))


def _is_commit(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", text) is not None


def _cached_commit(repo_dir: Path) -> str | None:
    try:
        commit = (repo_dir / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return commit if _is_commit(commit) else None


def _cached_listing(repo_dir: Path, commit: str) -> set[str] | None:
    for folder in ("unpad", "trees"):  # recent versions of huggingface_hub keep one of their own
        with contextlib.suppress(CheckpointError, KeyError, TypeError):
            record = read_json(repo_dir / folder / f"{commit}.json")
            if record["format_version"] == _LISTING_VERSION:
                return set(map(str, record["files"]))
    return None


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent.parent / f".{os.getpid()}-{threading.get_ident()}.draft"
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _list(repo: str, timeout: float) -> tuple[str, dict[str, int]]:
    """The newest commit, and the size of each of its files."""
    from concurrent.futures import Future

    import huggingface_hub

    future: Future[huggingface_hub.ModelInfo] = Future()

    def request() -> None:
        try:
            api = huggingface_hub.HfApi()
            future.set_result(api.model_info(repo, files_metadata=True, timeout=timeout))
        except Exception as error:
            future.set_exception(error)

    # The client's timeout covers neither name look-ups nor a reply that trickles in.
    threading.Thread(target=request, name="unpad-hub", daemon=True).start()
    try:
        info = future.result(timeout)
    except Exception as error:  # its type depends on the client's HTTP library
        raise _hub_error(repo, error, None) from error
    if not _is_commit(commit := str(info.sha)):
        raise NotFetchedError(f"the hub named no commit for {repo}")
    files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return commit, {name: size for name, size in files.items() if _is_safe_path(name)}


def _is_safe_path(name: str) -> bool:
    return not {"", ".."} & set(re.split(r"[/\\]", name))


def _download(repo: str, commit: str, name: str, size: int) -> None:
    import huggingface_hub

    # The client draws its bar only on a terminal; a log still gets a line for each long wait.
    if _is_weights(name):
        amount = f" ({size / 1e6:,.0f} MB)" if size else ""  # mirrors may omit sizes
        print(f"Downloading {repo}/{name}{amount}", file=sys.stderr, flush=True)
    try:
        huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=_cache_folder())
    except Exception as error:
        raise _hub_error(repo, error, name) from error


def _download_header(repo: str, commit: str, name: str, listed_size: int, path: Path) -> None:
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(repo, name, revision=commit)

    def fetch_range(start: int, stop: int) -> tuple[bytes, int]:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers = huggingface_hub.utils.build_hf_headers() | wanted
        try:
            with huggingface_hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                huggingface_hub.utils.hf_raise_for_status(response)
                size = response.headers.get("Content-Range", "").rpartition("/")[2]
                first = start if size else 0  # a mirror may ignore the range
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= stop - first:
                        break
                total = int(
                    size or response.headers.get("Content-Length") or listed_size or len(data)
                )
                return bytes(data[start - first : stop - first]), total
        except Exception as error:
            raise NoHeadersError(str(_hub_error(repo, error, name))) from error

    try:
        write_header(path, fetch_range)
    except OSError as error:
        raise NoHeadersError(f"could not save a header as {path}: {error.strerror}") from error


def _hub_error(repo: str, error: BaseException, file: str | None) -> CheckpointError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the client blames the connection for every refusal
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = str(error).strip().partition("\n")[0] or "no answer in time"
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{repo} is gated: accept its terms on its hub page, then {log_in}")
    if status == 401 and "Invalid credentials" in str(error):
        return CheckpointError(f"the hub rejects your token, which may have expired: {log_in} anew")
    if isinstance(error, errors.DisabledRepoError):
        return CheckpointError(f"the hub has disabled {repo}")
    if isinstance(error, OSError) and error.errno in _UNWRITABLE and file is not None:
        return CheckpointError(
            f"could not save {file} of {repo} in {_cache_folder()}: {error.strerror}. "
            "HF_HUB_CACHE can name another folder"
        )
    if file is not None:
        return CheckpointError(f"could not download {file} of {repo}: {cause}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return NotFetchedError("it is not fully cached, while HF_HUB_OFFLINE forbids downloads")
    if isinstance(error, errors.HFValidationError):
        return NotFetchedError("it is not a valid hub id")
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return NotFetchedError(f"the hub offers no such model (if it is private, {log_in})")
    if status == 429:
        return NotFetchedError(f"the hub is limiting your requests: wait, or {log_in}")
    return NotFetchedError(f"it is not fully cached, while the hub cannot be reached ({cause})")
