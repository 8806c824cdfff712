"""`freeze`: inference with constant weights."""
