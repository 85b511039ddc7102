"""The rows that their file marks as not to be learnt: by a `label` of false, or a `weight` of 0."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from unpad.datafiles import DataFile, Row
from unpad.errors import PromptError
from unpad.training.columns import Columns, Parts, as_number, is_empty

_NO_LABEL = ("n/a", "na", "nan", "null", "none", "-")


class RowFilter:
    def __init__(self, file: DataFile, columns: Columns) -> None:
        self._file, self._columns = file, columns

    def keeps(self, parts: Parts) -> bool:
        """Says why not in `parts.warnings`."""
        if "label" in parts.kind.optional and parts.has("label"):
            label, name = parts.value("label"), parts.name("label")
            is_boolean = str(label).strip().lower() in ("true", "false")
            if _verdict(label) is None or not (is_boolean or self._labels_are_verdicts):
                parts.warnings.add(
                    f"trained whatever {name} says: it has other values than true and false"
                )
            elif _verdict(label) in (0, -1):
                parts.warnings.add(
                    f"left out as rejected answers: {name} is false. --columns label= trains them"
                )
                return False
        if parts.has("weight"):
            weight, name = as_number(parts.value("weight")), parts.name("weight")
            if weight is not None and weight <= 0:
                parts.warnings.add(f"left out: {name} is 0 or less. --columns weight= trains them")
                return False
            if weight != 1:
                parts.warnings.add(f"whose {name} is neither 0 nor 1: it counts as 1")
        return True

    @cached_property
    def _labels_are_verdicts(self) -> bool:
        """A label of 0 means false, unless other rows show that it is one class among several."""
        found = set()
        for row in self._file.items():
            with suppress(PromptError):  # reported when the row is read for training
                parts = Parts(row, self._columns) if isinstance(row, Row) else None
                label = parts.value("label") if parts and "label" in parts.kind.optional else None
                if not is_empty(label) and str(label).strip().lower() not in _NO_LABEL:
                    found.add(_verdict(label))
            if not (found <= {1, 0} or found <= {1, -1}):
                return False
        return True


def _verdict(label: Any) -> float | None:
    return {"yes": 1, "no": 0}.get(str(label).strip().lower(), as_number(label))
