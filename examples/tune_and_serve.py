"""Fine-tunes on packed chats, and serves the result. It needs the `torch` extra, and openai.

python examples/tune_and_serve.py [MODEL [FLAGS FOR unpad train]]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from openai import OpenAI

FACTS = {
    "Who runs the shop?": "Odile runs it.",
    "When do you open?": "At seven, sharp.",
    "Do you sell bicycles?": "Only tandems.",
}
UNPAD = [sys.executable, "-m", "unpad"]

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
flags = sys.argv[2:] or ["--lora-rank", "8", "--learning-rate", "2e-3", "--epochs", "12"]
with tempfile.TemporaryDirectory() as folder:
    data, tuned = Path(folder, "chats.jsonl"), Path(folder, "tuned")
    rows = (json.dumps({"user": asked, "assistant": answer}) for asked, answer in FACTS.items())
    data.write_text("\n".join(rows))
    subprocess.run([*UNPAD, "train", model, data, "--out", tuned, *flags], check=True)

    serve = [*UNPAD, "serve", tuned, "--port", "0"]  # any free port, named when the server is ready
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Serving"))
            client = OpenAI(base_url=re.search(r"http://\S+", ready)[0] + "/v1", api_key="unused")
            for asked in FACTS:
                messages = [{"role": "user", "content": asked}]
                reply = client.chat.completions.create(
                    model="any", messages=messages, max_tokens=20
                )
                print(asked, reply.choices[0].message.content)
        finally:
            server.terminate()
