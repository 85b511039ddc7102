"""Labels a spreadsheet of support tickets: python examples/label_tickets.py [MODEL]"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

LABELS = ["billing", "shipping", "password"]
TICKETS = Path(__file__).with_name("tickets.csv")

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with tempfile.TemporaryDirectory() as folder:
    labels, out = Path(folder, "labels.txt"), Path(folder, "out.csv")
    labels.write_text("\n".join(LABELS))
    command = [sys.executable, "-m", "unpad", "batch", model, TICKETS, "--out", out]
    command += ["--template", "{subject}: {body}\nTopic:", "--labels", labels]
    subprocess.run(command, check=True)
    with out.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            print(f"{row['label']:10} {float(row['confidence']):4.0%}  {row['subject']}")
