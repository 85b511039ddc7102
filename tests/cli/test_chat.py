import re
import sys
import time

import pexpect
import pytest


@pytest.fixture
def terminal(model):
    """Starts `unpad chat` in a pseudo-terminal, and waits for its prompt."""
    children = []

    def start(*flags):
        arguments = ["-m", "unpad", "chat", model, "--threads", "1", *map(str, flags)]
        children.append(pexpect.spawn(sys.executable, arguments, timeout=20))
        children[-1].expect_exact("> ")
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def prompt_tokens(child, message):
    child.sendline(message)
    child.expect(rb"(\d+) prompt tokens")
    count = int(child.match[1])
    child.expect_exact("> ")
    return count


def leave(child):
    child.sendeof()
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_each_turn_sees_the_conversation_until_it_is_cleared(unpad_command, model, reference):
    flags = ("--system", "Be kind", "--max-new-tokens", 3, "--json")
    script = b"Hi\r\n\nMore\n/clear\nHi"
    first, second, third = unpad_command("chat", model, *flags, stdin=script).json_lines()
    turns = [("system", "Be kind"), ("user", "Hi"), ("assistant", first["text"]), ("user", "More")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = reference[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert second["usage"]["prompt_tokens"] == len(expected)
    assert third["token_ids"] == first["token_ids"]


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(terminal, reference):
    [word] = reference[1].encode(" again")
    child = terminal("--logit-bias", f"{word}=100")
    for message in ("Go on for ever", "Once more"):
        child.sendline(message)
        child.expect_exact(" again again")
        child.sendintr()
        child.expect_exact("Stopped")
        child.expect_exact("> ")
    time.sleep(0.5)  # Python's readline misses a signal between its prompt and its wait for a key
    child.sendintr()
    child.expect_exact("> ")
    assert leave(child) == 0


def test_a_refused_message_leaves_the_conversation_as_it_was(terminal):
    child = terminal("--context", 64, "--max-new-tokens", 2, "--system", "S")
    first = prompt_tokens(child, "Hi")
    second = prompt_tokens(child, "Hi")
    child.sendline("/clear")
    assert prompt_tokens(child, "Hi") == first

    child.sendline("word " * 60)
    child.expect(re.compile(rb"64.*not sent.*/clear.*> ", re.DOTALL))
    assert prompt_tokens(child, "Hi") == second
    assert leave(child) == 0


def test_the_model_cannot_send_escapes_to_the_terminal(terminal, reference):
    [escape] = reference[1].encode("\x1b")
    child = terminal("--logit-bias", f"{escape}=100", "--max-new-tokens", 2)
    child.sendline("Hi")
    child.expect_exact(r"\x1b\x1b")
    child.expect_exact("> ")
    assert leave(child) == 0


def test_a_script_that_overflows_the_context_fails(unpad_command, model):
    outcome = unpad_command("chat", model, "--context", 48, stdin=b"Hi\nHi\n")
    assert outcome.status == 1
    assert "cut short" in outcome.err and "not sent" in outcome.err


def test_a_line_in_another_encoding_is_refused(unpad_command, model):
    outcome = unpad_command("chat", model, "--max-new-tokens", 1, stdin=b"caf\xe9\n")
    assert outcome.status == 1 and "at character 4" in outcome.err
