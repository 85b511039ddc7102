import os
import subprocess
import sys

import pytest
import torch

PROMPT = "Once upon a time"


def continuation(reference, ids, count):
    network, _ = reference
    output = network.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(ids) :].tolist()


def process(model, *flags, **popen):
    command = [sys.executable, "-m", "unpad", "generate", model, PROMPT, "--threads", "1", *flags]
    return subprocess.Popen(command, **{"stdout": -1, "stderr": -1, **popen})


def test_text_is_transformers_from_an_argument_a_pipe_or_as_json(unpad_command, model, reference):
    _, tokenizer = reference
    ids = continuation(reference, tokenizer.encode(PROMPT), 8)
    streamed = unpad_command("generate", model, PROMPT, "--max-new-tokens", 8)
    assert (streamed.status, streamed.out) == (0, tokenizer.decode(ids) + "\n")
    assert "8 new tokens" in streamed.err

    piped = f"{PROMPT}\r\n".encode("utf-16")
    flags = ("--max-new-tokens", 8, "--json", "--logprobs", 2)
    [result] = unpad_command("generate", model, *flags, stdin=piped).json_lines()
    assert (result["token_ids"], result["finish_reason"]) == (ids, "length")
    assert result["usage"]["prompt_tokens"] == 4
    assert len(result["outputs"][0]["logprobs"]) == 8


def test_a_system_message_goes_through_the_chat_template(unpad_command, model, reference):
    messages = [{"role": "system", "content": "Be {{ brief }}"}, {"role": "user", "content": "Hi"}]
    prompt = reference[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    flags = ("--system", "Be {{ brief }}", "--max-new-tokens", 4, "--json")
    [result] = unpad_command("generate", model, "Hi", *flags).json_lines()
    assert result["token_ids"] == continuation(reference, prompt, 4)


def test_several_sequences_are_printed_whole(unpad_command, model):
    flags = (PROMPT, "--num-return-sequences", 2, "--temperature", 1, "--seed", 1)
    flags += ("--max-new-tokens", 3)
    [result] = unpad_command("generate", model, *flags, "--json").json_lines()
    first, second = (output["text"] for output in result["outputs"])
    assert unpad_command("generate", model, *flags).out == f"{first}\n---\n{second}\n"


def test_a_full_context_is_reported(unpad_command, model):
    assert "context of 16 is full" in unpad_command("generate", model, PROMPT, "--context", 16).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "--top-p", "7"], "top_p"),
        (["a", "--quant", "[/red]"], "[/red]"),
        (["a", "--logit-bias", "7"], "ID=BIAS"),
        (["caf\udce9"], "at character 4"),
        (["word " * 40, "--context", "16"], "16"),
    ],
)
def test_a_mistake_gets_one_message(unpad_command, model, arguments, cause):
    outcome = unpad_command("generate", model, *arguments)
    assert (outcome.status, outcome.out) == (1, "")
    [message] = outcome.err.splitlines()
    assert message.startswith("error: ") and cause in message


def test_a_closed_pipe_ends_generation_quietly(model):
    with process(model, "--ignore-eos") as running:
        assert running.stdout.read(1)
        running.stdout.close()
        assert (running.stderr.read(), running.wait(30)) == (b"", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_error(model):
    with open("/dev/full", "w") as full, process(model, stdout=full) as running:
        assert running.stderr.read() == b"error: cannot write the output: No space left on device\n"
        assert running.wait(30) == 1


def test_characters_that_the_output_cannot_hold_are_replaced(model, reference):
    [token] = reference[1].encode("é")
    flags = ("--logit-bias", f"{token}=100", "--max-new-tokens", "2")
    with process(model, *flags, env={**os.environ, "PYTHONIOENCODING": "ascii"}) as running:
        assert (running.communicate()[0], running.returncode) == (b"??\n", 0)
