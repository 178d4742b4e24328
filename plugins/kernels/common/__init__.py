"""Kernels and steps that every GPU uses."""
