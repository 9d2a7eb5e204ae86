"""Cohorts, folds, scores, saliency, edge statistics and prediction from saved folds."""
