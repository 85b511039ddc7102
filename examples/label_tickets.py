"""Labels a spreadsheet of support tickets: python examples/label_tickets.py [MODEL]"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

LABELS = ["billing", "shipping", "password"]
TICKETS = """subject,body
Charged twice,"My card was billed two times this month, please refund one."
Where is my parcel?,It was shipped last week and has not arrived.
Locked out,I forgot my password and the reset link has expired.
"""

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with tempfile.TemporaryDirectory() as folder:
    tickets, labels, out = (Path(folder, name) for name in ("in.csv", "labels.txt", "out.csv"))
    tickets.write_text(TICKETS)
    labels.write_text("\n".join(LABELS))
    command = [sys.executable, "-m", "unpad", "batch", model, tickets, "--out", out]
    command += ["--template", "{subject}: {body}", "--labels", labels]
    command += ["--system", f"Name the ticket's topic in one word: {', '.join(LABELS)}."]
    subprocess.run(command, check=True)
    with out.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            print(f"{row['label']:10} {float(row['confidence']):4.0%}  {row['subject']}")
