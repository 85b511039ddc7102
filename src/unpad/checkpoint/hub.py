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
from unpad.checkpoint.gguf import part_names
from unpad.checkpoint.headers import write_preview
from unpad.checkpoint.safetensors import shard_names
from unpad.errors import CheckpointError, UnpadError

_LISTING_VERSION = 1
_PATIENCE_SECONDS = 30.0
_PATIENCE_WITH_CACHE_SECONDS = 3.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class NotFetchedError(CheckpointError):
    """The hub has no such repository, or could not be asked."""


class _NotCachedError(CheckpointError):
    pass


def fetch(repo: str, tag: str | None, weights: bool, previews: Path | None = None) -> Path:
    """The cached folder or GGUF file, downloaded as far as necessary.

    Given a folder for previews, a checkpoint that is not cached gets only its headers, there.
    """
    home = _cache_folder() / f"models--{repo.replace('/', '--')}"
    fallback = None
    if commit := _cached_commit(home):
        snapshot = home / "snapshots" / commit
        listing = _cached_listing(home, commit)
        present = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}

        def require(names: Collection[str]) -> None:
            if not present.issuperset(names):
                raise _NotCachedError

        # Any refusal may be out of date, so the hub is asked before it is repeated.
        with contextlib.suppress(UnpadError):
            fallback = _gather(repo, snapshot, listing or present, tag, weights, require)
        if fallback and listing:
            return fallback

    try:
        commit, sizes = _list(repo, _PATIENCE_WITH_CACHE_SECONDS if fallback else _PATIENCE_SECONDS)
        snapshot = previews or home / "snapshots" / commit

        def download(names: Collection[str]) -> None:
            for name in names:
                if name not in sizes:
                    raise CheckpointError(f"{repo} is incomplete: it lacks {name}")
                if previews:
                    _preview(repo, commit, name, previews / name)
                elif not (snapshot / name).is_file():
                    _download(repo, commit, name, sizes[name])

        path = _gather(repo, snapshot, sizes, tag, weights, download)
    except CheckpointError:
        if fallback:
            return fallback
        raise
    if previews:
        return path
    with contextlib.suppress(OSError):  # a read-only cache still works
        record = {"format_version": _LISTING_VERSION, "files": sorted(sizes)}
        _replace(home / "unpad" / f"{commit}.json", json.dumps(record))
        _replace(home / "refs" / "main", commit)
    return path


def _gather(
    repo: str,
    snapshot: Path,
    files: Collection[str],
    tag: str | None,
    weights: bool,
    obtain: Callable[[Collection[str]], None],
) -> Path:
    """Obtain what is needed, small files first, so that a refusal comes before a long download."""
    if chosen := layout.choose_gguf(repo, files, tag, weights):
        obtain(part_names(chosen) if weights else [chosen])
        return snapshot / chosen
    side_files = layout.side_files(files)
    if weights and "config.json" in files:
        obtain(["config.json"])
        layout.refuse_remote_code(repo, read_json(snapshot / "config.json"))
    entry = layout.choose_safetensors(repo, files) if weights else None
    if "config.json" not in files and (weights or not side_files):
        raise CheckpointError(f"{repo} has no config.json")
    obtain(side_files)
    if entry:
        obtain([entry])
        if entry.endswith(".json"):
            obtain(shard_names(snapshot / entry))
    return snapshot


def _cache_folder() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()


def _is_commit(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", text) is not None


def _cached_commit(home: Path) -> str | None:
    try:
        commit = (home / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return commit if _is_commit(commit) else None


def _cached_listing(home: Path, commit: str) -> set[str] | None:
    for folder in ("unpad", "trees"):  # recent versions of huggingface_hub keep one of their own
        with contextlib.suppress(CheckpointError, KeyError, TypeError):
            record = read_json(home / folder / f"{commit}.json")
            if record["format_version"] == _LISTING_VERSION:
                return set(map(str, record["files"]))
    return None


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent.parent / f".{os.getpid()}-{threading.get_ident()}.draft"
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _list(repo: str, patience: float) -> tuple[str, dict[str, int]]:
    """The newest commit, and the size of each of its files."""
    from concurrent.futures import Future

    import huggingface_hub

    answer: Future[huggingface_hub.ModelInfo] = Future()

    def ask() -> None:
        try:
            answer.set_result(
                huggingface_hub.HfApi().model_info(repo, files_metadata=True, timeout=patience)
            )
        except Exception as error:
            answer.set_exception(error)

    # The client's timeout covers neither name look-ups nor a reply that trickles in.
    threading.Thread(target=ask, name="unpad-hub", daemon=True).start()
    try:
        info = answer.result(patience)
    except Exception as error:  # the kinds depend on the client's HTTP library
        raise _explain(repo, error, None) from error
    if not _is_commit(commit := str(info.sha)):
        raise NotFetchedError(f"the hub named no commit for {repo}")
    files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return commit, {name: size for name, size in files.items() if _stays_inside(name)}


def _stays_inside(name: str) -> bool:
    return not {"", ".."} & set(re.split(r"[/\\]", name))


def _download(repo: str, commit: str, name: str, size: int) -> None:
    import huggingface_hub

    # The client draws its bar only on a terminal; a log still gets a line for each long wait.
    if name.lower().endswith((".safetensors", ".gguf")):
        amount = f" ({size / 1e6:,.0f} MB)" if size else ""  # mirrors may not tell
        print(f"Downloading {repo}/{name}{amount}", file=sys.stderr, flush=True)
    try:
        huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=_cache_folder())
    except Exception as error:
        raise _explain(repo, error, name) from error


def _preview(repo: str, commit: str, name: str, path: Path) -> None:
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(repo, name, revision=commit)

    def fetch_range(start: int, stop: int) -> tuple[bytes, int]:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers = huggingface_hub.utils.build_hf_headers() | wanted
        try:
            with huggingface_hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_PATIENCE_SECONDS
            ) as reply:
                huggingface_hub.utils.hf_raise_for_status(reply)
                size = reply.headers.get("Content-Range", "").rpartition("/")[2]
                first = start if size else 0  # a mirror may ignore the range
                data = bytearray()
                for chunk in reply.iter_bytes():
                    data += chunk
                    if len(data) >= stop - first:
                        break
                total = int(size or reply.headers.get("Content-Length") or len(data))
                return bytes(data[start - first : stop - first]), total
        except Exception as error:
            raise _explain(repo, error, name) from error

    write_preview(path, fetch_range)


def _explain(repo: str, error: BaseException, file: str | None) -> CheckpointError:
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
