"""Bidirectional deep brain connectivity mapping."""
