"""The stages of `compile`: export, fuse, build and validate."""
