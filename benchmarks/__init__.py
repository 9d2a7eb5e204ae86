"""Benchmarks of each stage against reference implementations: `python -m benchmarks [NAME ...]`."""
