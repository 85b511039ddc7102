"""Asks several questions about a picture: python examples/ask_picture.py PICTURE [MODEL]"""

import sys

import unpad

QUESTIONS = ["What is this?", "What is its main colour?", "Is there a person in it?"]

picture = {"type": "image", "image": sys.argv[1]}
with unpad.LLM(sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
    for question in QUESTIONS:
        # The picture comes first, so that later questions find it in the prefix cache.
        message = {"role": "user", "content": [picture, {"type": "text", "text": question}]}
        result = llm.chat([message], max_new_tokens=30)
        print(f"{question} {result.text.strip()!r} ({result.usage.cached_tokens} tokens cached)")
