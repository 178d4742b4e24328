"""Triton kernels. Only the compiler and the interpreter import the folders. Launches share the two loose files."""
