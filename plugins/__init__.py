"""Plugin ops: their declarations, kernels, launch plans and C++ library."""
