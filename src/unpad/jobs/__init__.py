"""Batch jobs: a result for each row of a file (`run`) or of a Ray dataset (`ray`)."""
