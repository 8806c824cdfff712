"""The kernels. An op's back ends share their functions' names and arguments: see csrc/kernels.h.

Callers check the arguments and allocate the outputs. Kernels fill them.
"""
