"""One function per report figure. Each returns None if its figure does not apply."""
