"""Tuned numerical routines, compiled by Numba: arrays in, arrays out.

Kernels know nothing of torch and draw no random numbers. They do not check bounds, so their callers must check shapes.
``threads.py`` runs the large ones on several threads. A "slope" is a local derivative, and ``d_x`` is the gradient of the
loss with respect to ``x``.
"""
