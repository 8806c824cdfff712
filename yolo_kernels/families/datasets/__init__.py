"""What the swaps of every family's data set have in common."""
