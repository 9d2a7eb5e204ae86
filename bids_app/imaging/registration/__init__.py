"""Rigid, affine and nonlinear registration, and head motion estimation."""
