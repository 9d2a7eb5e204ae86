"""HTML reports, their figures and the methods text, rendered from the derivatives on disk."""
