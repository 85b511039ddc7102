"""Trains a LoRA adapter on GSM8K, serves it beside its base model, and scores both.

python examples/tune_adapter.py train.jsonl [MODEL [FLAGS FOR unpad train]]

The file is grade_school_math/data/train.jsonl of https://github.com/openai/grade-school-math.
The task is to turn one step of a worked answer into a calculator's input, as GSM8K's annotations
do. It needs the `torch` extra, and openai.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

PROBLEMS = 360  # of about three steps each; a sixth of them are held out
SYSTEM = (
    "Write the step's arithmetic for a calculator, and nothing else. "
    'For "Tom pays $3 x 4 pens = $12.", write 3*4'
)
ANNOTATION = re.compile(r"<<([^=]+)=[^>]*>>")  # as in "48/2 = <<48/2=24>>24 clips"
UNPAD = [sys.executable, "-m", "unpad"]

Chat = list[dict[str, str]]


def chats(problems: list[str]) -> list[Chat]:
    steps = (step for line in problems for step in json.loads(line)["answer"].splitlines())
    return [
        [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": ANNOTATION.sub("", step)},
            {"role": "assistant", "content": found[0]},
        ]
        for step in steps
        if len(found := ANNOTATION.findall(step)) == 1
    ]


def report(client: OpenAI, name: str, held_out: list[Chat]) -> None:
    def answer(chat: Chat) -> str:
        reply = client.chat.completions.create(
            model=name, messages=chat[:-1], max_tokens=24, temperature=0
        )
        return reply.choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(answer, held_out))
    # Spaces and a result after "=" are forgiven.
    given = (it.partition("=")[0].replace(" ", "").strip() for it in answers)
    right = sum(it == chat[-1]["content"] for it, chat in zip(given, held_out, strict=True))
    print(f"{name}: {held_out[0][1]['content']!r} -> {answers[0]!r}")
    print(f"{name}: {right} of {len(held_out)} held-out steps right ({right / len(held_out):.0%})")


problems = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()[:PROBLEMS]
held_out, trained = chats(problems[: len(problems) // 6]), chats(problems[len(problems) // 6 :])
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
flags = ["--lora-rank", "8", "--learning-rate", "1e-3", "--batch-tokens", "1024", *sys.argv[3:]]
with tempfile.TemporaryDirectory() as folder:
    data, out = Path(folder, "steps.jsonl"), Path(folder, "tuned")
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in trained))
    train = [*UNPAD, "train", model, data, "--out", out, "--holdout", "0", "--save-dtype", "none"]
    subprocess.run([*train, *flags], check=True)

    # One copy of the weights answers to both names. Port 0 is any free port.
    serve = [*UNPAD, "serve", f"base={model}", f"--adapter=tuned={out / 'adapter'}", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.search(r"http://\S+", ready)[0]
            with OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
                for name in ("base", "tuned"):
                    report(client, name, held_out)
        finally:
            server.terminate()
