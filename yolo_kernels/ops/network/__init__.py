"""Runs many blocks as one op, so that work can be fused across them. `plan.py` describes the work."""
