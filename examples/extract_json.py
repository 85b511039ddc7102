"""Extracts JSON through the OpenAI client (pip install openai).

unpad serve HuggingFaceTB/SmolLM2-135M-Instruct &
python examples/extract_json.py [URL]
"""

import sys

from openai import OpenAI
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int
    city: str


TEXT = "Maria Keller, who is 34 years old, lives in Lisbon."

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
completion = OpenAI(base_url=url, api_key="unused").chat.completions.parse(
    model="any",
    messages=[{"role": "user", "content": f"{TEXT}\n\nGive the name, age and city as JSON."}],
    response_format=Person,
    max_completion_tokens=100,
)
print(completion.choices[0].message.parsed.model_dump_json())
