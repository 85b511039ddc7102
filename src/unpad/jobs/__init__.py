"""Batch jobs: rows in, a result for each out. From a file (`run`) or a Ray dataset (`ray`)."""
