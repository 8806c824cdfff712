"""Moved to families/verdicts.py."""

from ...verdicts import tell

__all__ = ["tell"]
