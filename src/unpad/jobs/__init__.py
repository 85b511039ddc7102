"""Batch jobs: a result for each row of a file (`run`, `embedding`) or of a Ray dataset (`ray`)."""
