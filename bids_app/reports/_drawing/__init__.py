"""Charts, matrices, slices and glass brains as SVG, drawn from arrays without file access."""
