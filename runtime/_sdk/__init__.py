"""`scriptoptim build --sdk`: all that C and C++ need to make an optimizer with no Python."""
