"""Captures and replays CUDA graphs."""
