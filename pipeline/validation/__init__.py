"""Judging a model against its reference."""
