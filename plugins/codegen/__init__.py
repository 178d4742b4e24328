"""Compiling kernels ahead of time, and encoding them for the plugin library."""
