"""Each op in plain PyTorch.

These are the ops' definitions, the tests' oracles, and what runs under tracing, in float64 and on devices
that have no kernel.
"""
