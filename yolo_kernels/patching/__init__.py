"""`patch`, `unpatch` and `explain`."""
