"""A fused network as a list of steps, and the passes that run it.

builder.py    makes a plan, out of the steps in steps/ and the records in ir.py
bind.py       checks a plan against its weights and inputs
run.py        runs it: through inference.py, or through autograd.py, forward.py and backward.py
reference.py  runs it in plain PyTorch
"""
