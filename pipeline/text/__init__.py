"""From users' text files to input tensors."""
