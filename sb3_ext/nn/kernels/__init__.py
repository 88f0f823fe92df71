"""Tuned numerical routines, compiled by Numba: arrays in, arrays out.

Kernels know nothing of torch, draw no random numbers and start no threads. They do not check bounds,
so their callers own the shapes.
"""
