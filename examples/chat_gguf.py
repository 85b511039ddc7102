"""Chats with a GGUF file, a line at a time: python examples/chat_gguf.py FILE.gguf"""

import sys

import unpad

with unpad.LLM(sys.argv[1]) as llm:
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        for piece in llm.stream(messages, max_new_tokens=200):
            print(piece.text, end="", flush=True)
            answer += piece.text
        print()
        messages.append({"role": "assistant", "content": answer})
