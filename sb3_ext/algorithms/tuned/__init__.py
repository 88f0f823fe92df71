"""The bridge from torch modules to the kernels, which the tuned back end of every algorithm shares."""
