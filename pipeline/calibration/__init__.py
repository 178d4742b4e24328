"""Choosing the scales of FP8 and INT8 engines, and the GEMMs that use them."""
