"""Confounds, filtering, functional depth and functional connectivity."""
