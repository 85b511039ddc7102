"""The packed ops as Triton kernels, forward and backward. `ops.py` gives their contracts.

None synchronises with the host or uses atomics: partial sums are stored, then added in order.
"""
