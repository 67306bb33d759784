"""The path of a step: check, measure, apply, finish."""
