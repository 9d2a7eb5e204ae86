"""Group-level input: selection and reading of the connectomes of any supported pipeline."""
