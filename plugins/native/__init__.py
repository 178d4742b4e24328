"""The C++ plugin library: building it, and calling it from Python."""
