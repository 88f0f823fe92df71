"""Networks on either back end, the operations that updates are written in, and the bridge from torch modules to kernels."""
