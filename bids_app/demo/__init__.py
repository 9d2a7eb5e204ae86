"""A simulated study with known ground truth."""
