"""Serving on Triton Inference Server, and bulk work on Ray."""
