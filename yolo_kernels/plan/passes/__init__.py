"""The ways to run a plan's steps. Each class is what a step's rule of that kind is given as `run`."""
