"""Susceptibility distortion: field estimation and correction."""
