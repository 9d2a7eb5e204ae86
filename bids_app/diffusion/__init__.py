"""Gradients, fiber orientations, tracking and structural connectivity."""
