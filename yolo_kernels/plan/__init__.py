"""A fused network as a list of steps, and the passes that run it.

builder.py   makes a plan out of the records in ir.py and the kinds of step in steps/
bind.py      checks a plan against its weights (params.py) and its inputs
run.py       runs it: in inference directly, and in training through autograd/
passes/      what the steps' rules work on: forward, backward, inference and plain PyTorch
replay/      records a pass that repeats, and replays it without its Python
native.py    turns a plan into one native call on the CPU
frozen/      runs a plan whose weights never change, as that call where it can
"""
