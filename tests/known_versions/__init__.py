"""Finds the versions of upstream's functions that a clone has held. See docs/known-versions.md."""
