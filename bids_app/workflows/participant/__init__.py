"""The participant level: `level` plans, and `person` takes one person through the stages."""
