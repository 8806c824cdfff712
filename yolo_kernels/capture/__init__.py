"""Records the operators that a model calls, and runs them as fused plans."""
