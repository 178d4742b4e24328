"""Learning what part of a graph computes by evaluating it."""
