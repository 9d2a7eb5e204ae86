"""DSBGM, BEBOP, their baselines and references."""
