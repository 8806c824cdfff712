"""The head of a frozen detector."""
