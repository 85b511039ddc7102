import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from unpad.cli.perplexity import Method, cut_windows

TEXT = " ".join(f"Line {n} holds a few plain words." for n in range(9))


def losses(reference, ids):
    with torch.no_grad():
        logits = reference[0](torch.tensor([ids])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT + "\n")
    return tmp_path / "text.txt"


def test_a_text_within_one_window_has_transformers_perplexity(unpad_command, model, reference):
    expected = math.exp(losses(reference, reference[1].encode(TEXT)).mean())
    outcome = unpad_command("perplexity", model, "-", stdin=TEXT.encode())
    assert float(outcome.out.split()[0]) == pytest.approx(expected, rel=1e-4)


def test_llama_cpps_method_scores_second_halves(unpad_command, model, reference, text_file):
    ids = reference[1].encode(TEXT)
    halves = torch.cat([losses(reference, ids[at : at + 16])[8:] for at in (0, 16, 32)])
    flags = ("--method", "llama.cpp", "--window", 16, "--max-windows", 3, "--json")
    [result] = unpad_command("perplexity", model, text_file, *flags).json_lines()
    assert result["scored_tokens"] == 3 * 7
    assert result["perplexity"] == pytest.approx(math.exp(halves.mean()), rel=1e-4)


@settings(derandomize=True, deadline=None)
@given(length=st.integers(0, 40), size=st.integers(4, 12), has_bos=st.booleans())
def test_windows_predict_every_token_but_the_first_once(length, size, has_bos):
    tokens = list(range(length))
    windows, skipped = cut_windows(tokens, tokens[:1] if has_bos else [], size, Method.ALL)
    assert [token for window in windows for token in window[1 + skipped :]] == tokens[1:]
    assert all(2 <= len(window) <= size for window in windows)
    assert not has_bos or all(window[0] == 0 for window in windows)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--method", "llama.cpp"], "512 are needed"), (["--window", 64, "--context", 32], "of 32")],
)
def test_a_window_that_cannot_be_filled_is_refused(unpad_command, model, text_file, flags, cause):
    outcome = unpad_command("perplexity", model, text_file, *flags)
    assert outcome.status == 1 and cause in outcome.err
