"""Pure functions in torch: the readable definition of the maths that the kernels speed up."""
