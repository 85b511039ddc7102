"""The 8 best rewrites of a sentence, with scores: python examples/best_rewrites.py [MODEL]"""

import sys

import unpad

SENTENCE = "The meeting was put off because the boss was ill."

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with unpad.LLM(model, quant="q8_0") as llm:
    request = f"Paraphrase: {SENTENCE}"
    result = llm.chat(request, num_beams=8, num_return_sequences=8, max_new_tokens=24)
for output in result.outputs:  # best first; a score is the mean log-probability of its tokens
    print(f"{output.score:6.2f}  {output.text}")
