"""A transformers script with one import changed: python examples/swap_import.py [MODEL]"""

import sys

from transformers import AutoTokenizer

from unpad.hf import AutoModelForCausalLM  # was: from transformers import AutoModelForCausalLM

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to("cpu").eval()

messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs.to(model.device), max_new_tokens=12)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
