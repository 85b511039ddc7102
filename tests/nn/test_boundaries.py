import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.packed import offsets_of, positions_of
from unpad.errors import OptionError
from unpad.nn import to_cu_seqlens, to_position_ids, to_seq_idx


def convert(batch, length, **forms):
    tensors = {name: torch.tensor(form) for name, form in forms.items()}
    return to_cu_seqlens(batch, length, **tensors).tolist()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_the_forms_convert_into_each_other(lengths):
    offsets = offsets_of(lengths)
    forms = {"position_ids": to_position_ids(offsets), "seq_idx": to_seq_idx(offsets)}
    assert torch.equal(forms["position_ids"], positions_of(lengths))
    for name, form in {**forms, "cu_seqlens": offsets}.items():
        assert torch.equal(to_cu_seqlens(1, sum(lengths), **{name: form}), offsets)


def test_a_row_always_starts_a_sequence():
    assert convert(2, 3) == [0, 3, 6]
    assert convert(2, 3, position_ids=[[0, 1, 2], [3, 0, 1]]) == [0, 3, 4, 6]
    assert convert(2, 3, position_ids=[[7, 0, 1]]) == [0, 1, 3, 4, 6]
    assert convert(2, 3, seq_idx=[[0, 0, 1], [1, 1, 4]]) == [0, 2, 3, 5, 6]
    assert convert(2, 3, cu_seqlens=[0, 4, 6]) == [0, 3, 4, 6]


def test_empty_sequences_and_padding_are_allowed():
    assert convert(1, 3, cu_seqlens=[0, 1, 1, 3], position_ids=[[0, 0, 1]]) == [0, 1, 1, 3]
    assert convert(1, 5, position_ids=[[1, 1, 0, 0, 1]], mask=[[0, 0, 1, 1, 1]]) == [0, 3, 5]


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        ({"position_ids": [[0, 1, 3, 4]]}, r"position_ids\[0, 2\] is 3"),
        ({"position_ids": [[0, 1, 2, 1]]}, r"position_ids\[0, 3\] is 1"),
        ({"position_ids": [[-1, 0, 1, 2]]}, "is -1"),
        ({"position_ids": [[0, 1, 2]]}, "shape"),
        ({"position_ids": [[0.0, 1, 2, 3]]}, "integers"),
        ({"seq_idx": [[0, 1, 1, 0]]}, "must not fall"),
        ({"cu_seqlens": [1, 4]}, "start at 0"),
        ({"cu_seqlens": [0, 3, 2, 4]}, "never fall"),
        ({"cu_seqlens": [0, 5]}, "ends at 5, but there are 4"),
        ({"cu_seqlens": [[0, 4]]}, "shape"),
        ({"cu_seqlens": [0, 1, 4], "seq_idx": [[0, 0, 1, 1]]}, "disagree on whether token 1"),
        ({"position_ids": [[0, 1, 2, 3]], "seq_idx": [[0, 0, 1, 1]]}, "token 2"),
    ],
)
def test_inconsistent_boundaries_are_refused(forms, message):
    with pytest.raises(OptionError, match=message):
        convert(1, 4, **forms)
