"""Puts a plan into autograd's graph: links.py cuts it up, and chain.py runs the pieces as Functions."""
