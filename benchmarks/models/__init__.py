"""Reference implementations and data shared by the model benchmarks and tests."""
