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

from unpad.checkpoint import layout
from unpad.checkpoint.files import read_json
from unpad.checkpoint.gguf import split_names
from unpad.checkpoint.headers import write_header
from unpad.checkpoint.safetensors import shard_names
from unpad.errors import CheckpointError, UnpadError

_LISTING_VERSION = 1
_TIMEOUT_SECONDS = 30.0
_TIMEOUT_WITH_CACHE_SECONDS = 3.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class NotFetchedError(CheckpointError):
    """The hub has no such repository, or could not be asked."""


def fetch(repo: str, tag: str | None, weights: bool, headers_dir: Path | None = None) -> Path:
    """The cached folder or GGUF file, downloaded as far as necessary.

    With `headers_dir`, a checkpoint that is not cached has only its headers fetched, into there.
    """
    repo_dir = _cache_folder() / f"models--{repo.replace('/', '--')}"
    fallback = None
    if commit := _cached_commit(repo_dir):
        snapshot = repo_dir / "snapshots" / commit
        listing = _cached_listing(repo_dir, commit)
        present = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}

        def require(names: Collection[str]) -> None:
            if not present.issuperset(names):
                raise CheckpointError(f"{repo} is not fully cached")

        # An error from the cached copy may be out of date, so ask the hub before raising one.
        with contextlib.suppress(UnpadError):
            fallback = _resolve(repo, snapshot, listing or present, tag, weights, require)
        if fallback and listing:
            return fallback

    try:
        commit, sizes = _list(repo, _TIMEOUT_WITH_CACHE_SECONDS if fallback else _TIMEOUT_SECONDS)
        snapshot = headers_dir or repo_dir / "snapshots" / commit

        def download(names: Collection[str]) -> None:
            for name in names:
                if name not in sizes:
                    raise CheckpointError(f"{repo} is incomplete: it lacks {name}")
                if headers_dir:
                    _download_header(repo, commit, name, headers_dir / name)
                elif not (snapshot / name).is_file():
                    _download(repo, commit, name, sizes[name])

        path = _resolve(repo, snapshot, sizes, tag, weights, download)
    except CheckpointError:
        if fallback:
            return fallback
        raise
    if headers_dir:
        return path
    with contextlib.suppress(OSError):  # a read-only cache still works
        record = {"format_version": _LISTING_VERSION, "files": sorted(sizes)}
        _write_atomically(repo_dir / "unpad" / f"{commit}.json", json.dumps(record))
        _write_atomically(repo_dir / "refs" / "main", commit)
    return path


def _resolve(
    repo: str,
    snapshot: Path,
    files: Collection[str],
    tag: str | None,
    weights: bool,
    ensure: Callable[[Collection[str]], None],
) -> Path:
    """Calls `ensure` on the needed files, small ones first, to refuse before a long download."""
    if chosen := layout.choose_gguf(repo, files, tag, weights):
        ensure(split_names(chosen) if weights else [chosen])
        return snapshot / chosen
    side_files = layout.side_files(files)
    if weights and "config.json" in files:
        ensure(["config.json"])
        layout.refuse_remote_code(repo, read_json(snapshot / "config.json"))
    entry = layout.choose_safetensors(repo, files) if weights else None
    if "config.json" not in files and (weights or not side_files):
        raise CheckpointError(f"{repo} has no config.json")
    ensure(side_files)
    if entry:
        ensure([entry])
        if entry.endswith(".json"):
            ensure(shard_names(snapshot / entry))
    return snapshot


def _cache_folder() -> Path:
    home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()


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


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent.parent / f".{os.getpid()}-{threading.get_ident()}.draft"
    try:
        temporary.write_text(text)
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
    if name.lower().endswith((".safetensors", ".gguf")):
        amount = f" ({size / 1e6:,.0f} MB)" if size else ""  # mirrors may omit sizes
        print(f"Downloading {repo}/{name}{amount}", file=sys.stderr, flush=True)
    try:
        huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=_cache_folder())
    except Exception as error:
        raise _hub_error(repo, error, name) from error


def _download_header(repo: str, commit: str, name: str, path: Path) -> None:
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
                total = int(size or response.headers.get("Content-Length") or len(data))
                return bytes(data[start - first : stop - first]), total
        except Exception as error:
            raise _hub_error(repo, error, name) from error

    write_header(path, fetch_range)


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
