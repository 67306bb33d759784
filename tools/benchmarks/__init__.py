"""The suites that tools/bench runs."""
