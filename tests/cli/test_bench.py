import pytest

SIZES = ("--batch-size", 3, "--max-input-tokens", 10, "--max-new-tokens", 6)


def test_rates_count_the_whole_batch_and_leave_out_the_warm_up(unpad_command, model):
    flags = ("--warmup", 2, "--n-iterations", 1, "--random-weights", "--json")
    [result] = unpad_command("bench", model, *SIZES, *flags).json_lines()
    assert result["samples"]["total_seconds"] == [result["total_seconds"]]
    assert result["output_tokens_per_second"] * result["total_seconds"] == pytest.approx(3 * 6)
    assert result["prompt_tokens_per_second"] * result["first_token_seconds"] == pytest.approx(30)


def test_one_new_token_has_no_decode_rate(unpad_command, model):
    outcome = unpad_command("bench", model, "--max-new-tokens", 1, "--n-iterations", 1)
    assert "Prompt (tokens/s)" in outcome.out and "Decode" not in outcome.out


def test_a_run_that_the_context_would_shorten_is_refused(unpad_command, model):
    outcome = unpad_command("bench", model, *SIZES, "--context", 15)
    assert outcome.status == 1 and "context of 15" in outcome.err
