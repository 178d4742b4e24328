"""One fusion a file. Each exports RULES."""
