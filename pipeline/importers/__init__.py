"""Loading models from their own libraries' files."""
