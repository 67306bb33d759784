"""Turns a model and its loss into a job, and holds that job to the eager model."""
