"""Brain masks, bias field correction, tissue classes and native-space parcellations."""
