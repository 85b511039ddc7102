"""The packed ops as Triton kernels, forward and backward. `ops.py` gives their contracts.

None waits for the host, and none uses atomics: partial sums are stored apart, then added in order.
"""
