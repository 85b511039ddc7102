"""Damaged copies of valid files, for checking that a reader answers with one of our errors."""

import json
from contextlib import contextmanager

import pytest

from unpad import UnpadError

WRONG_VALUES = (None, 0, -1, 2**64, 10**400, float("nan"), "", "x\ud800", True, [], [[]], {"a": 1})
_WIDEST = 20  # a vocabulary's entries are all alike


def with_one_wrong_value(value):
    """Each copy of JSON data that has one part, at any depth, replaced or left out."""
    yield from WRONG_VALUES
    if isinstance(value, dict):
        for key in list(value)[: 1 if len(value) > _WIDEST else None]:
            yield {name: item for name, item in value.items() if name != key}
            yield from ({**value, key: wrong} for wrong in with_one_wrong_value(value[key]))
    elif isinstance(value, list) and value:
        yield from ([wrong, *value[1:]] for wrong in with_one_wrong_value(value[0]))


def damaged_json(valid):
    """From the bytes of a JSON value, those of many wrong ones."""
    yield from (json.dumps(wrong).encode() for wrong in with_one_wrong_value(json.loads(valid)))
    yield from (b"", valid[: len(valid) // 2], b"\xff" + valid, b"\0" * 99, b"[" * 10**5)


@contextmanager
def works_or_is_refused(what):
    try:
        yield
    except UnpadError:
        pass
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        pytest.fail(f"{what!r:.600} raised {error!r:.300}")
