"""Labels a CSV file with `choices`: python examples/label_with_choices.py [FILE.csv] [MODEL]"""

import csv
import sys
from pathlib import Path

import unpad

LABELS = ["billing", "shipping", "password"]

path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("tickets.csv")
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with open(path, newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
prompts = [f"{row['subject']}: {row['body']}\nTopic:" for row in rows]
with unpad.LLM(model) as llm:
    results = llm.generate(prompts, choices=LABELS)

out = csv.DictWriter(sys.stdout, [*rows[0], "label"])
out.writeheader()
out.writerows(row | {"label": result.text} for row, result in zip(rows, results, strict=True))
