"""Counts what a GPU would be asked to do, and times the host's part in it: `python -m benchmarks.counts`.

Everything runs on the stub GPU (tests/stub_gpu), so no figure here is a GPU's time.
"""
