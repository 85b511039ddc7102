"""Programs that run in the peers' own environment, so they import nothing else of ours."""

ANSWER = "answer: "
"""Starts each line that a worker writes for us; the libraries print other lines."""
