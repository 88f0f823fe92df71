"""Tuned numerical routines, compiled by Numba: arrays in, arrays out.

Kernels know nothing of torch and draw no random numbers. They do not check bounds, so their callers own the shapes.
``threads.py`` runs the large ones on several threads.
"""
