"""Refusing graphs that would take too much time or memory."""
