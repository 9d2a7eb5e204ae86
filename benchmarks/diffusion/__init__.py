"""Code shared by the diffusion benchmarks and tests."""
