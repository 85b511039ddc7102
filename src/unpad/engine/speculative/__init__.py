"""Speculative decoding: draft tokens run as extra rows, and the model verifies them."""
