"""Triton kernels. Only the compiler process and the interpreter import these."""
