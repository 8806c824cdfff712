"""Fused against stock, side by side: the cases, how they are measured, and the record of a run."""
