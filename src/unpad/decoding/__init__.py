"""Decoding policies (sampling, beam search, label scoring) and output constraints."""
