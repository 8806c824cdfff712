"""A fused network as a list of steps, and the passes that run it."""
