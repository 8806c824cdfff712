"""Adapters that run the package's functions on the fused ops."""
