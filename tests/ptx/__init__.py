"""Runs the PTX that Triton really compiles, on CPU tensors, for a GPU that is not here.

    def double():  # a module-level function, which runs in another process
        x = torch.ones(8)
        with card.launching() as kernels:
            my_triton_kernel[(1,)](x)
        return x, kernels

    x, kernels = process.run(90, double)

A launch goes through Triton's own compiler and launcher, to a stand-in for libcuda that interprets the PTX.

    process.py     starts the other process
    card.py        sets Triton up in it, and inspects each kernel that it loads
    interpreter/   the stand-in: checks bounds, alignment, barriers, and the cp.async and wgmma protocols
    sass.py        reads the machine code, for faults of ptxas that the PTX does not show
"""
