"""unpad and its peers, alternated on the same weights. Run `python -m benchmarks --help`."""
