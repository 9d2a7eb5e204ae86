"""Group inference on arrays: designs, permutations, linear models and connectome features."""
