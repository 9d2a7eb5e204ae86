"""Deep Signed Brain Graph Mining."""
