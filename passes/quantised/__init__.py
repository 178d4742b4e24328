"""Models that were quantised before they reached us."""
