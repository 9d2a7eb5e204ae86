"""Jobs, and the local and cluster executors that run them."""
