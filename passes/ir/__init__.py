"""A graph in memory, and the tools that match and rewrite it."""
