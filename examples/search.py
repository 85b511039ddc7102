"""Finds the passages that answer a question: embeddings choose a few, and a reranker sorts them."""

import unpad

PASSAGES = [
    "The Nile runs for about 6,650 km, and ends in the Mediterranean.",
    "Oslo lies at the head of a fjord.",
    "The Amazon carries more water than any other river.",
    "Cairo stands on the banks of the Nile.",
    "Bread needs flour, water, salt and yeast.",
]
QUESTION = "How long is the Nile?"

embedder = unpad.LLM("sentence-transformers/all-MiniLM-L6-v2", quant="q8_0")
similarities = embedder.embed(PASSAGES) @ embedder.embed(QUESTION)
nearest = [PASSAGES[index] for index in (-similarities).argsort()[:3]]

reranker = unpad.LLM("cross-encoder/ms-marco-MiniLM-L6-v2", quant="q8_0")
for score, passage in sorted(zip(reranker.rerank(QUESTION, nearest), nearest, strict=True))[::-1]:
    print(f"{score:6.2f}  {passage}")
