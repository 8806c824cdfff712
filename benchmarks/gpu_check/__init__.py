"""`make gpu-check`: builds for the GPU at hand, then checks and times it. See docs/gpu-check.md."""
