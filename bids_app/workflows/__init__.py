"""Workflows, which read inputs, call the processing packages and write outputs."""
