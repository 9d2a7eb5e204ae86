"""Quality control: checks, their thresholds, and the metrics table."""
