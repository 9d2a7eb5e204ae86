"""Registration, resampling, segmentation, and motion and distortion correction."""
