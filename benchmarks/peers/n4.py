"""Estimate a bias field by N4, with the settings of MRtrix3's dwibiascorrect: B0 MASK FIELD."""

import sys
import time

import ants

b0, mask = map(ants.image_read, sys.argv[1:3])
start_time = time.perf_counter()
field = ants.n4_bias_field_correction(
    b0,
    mask,
    shrink_factor=4,
    convergence={"iters": [1000], "tol": 0.0},
    spline_param=100,
    return_bias_field=True,
)
seconds = time.perf_counter() - start_time
ants.image_write(field, sys.argv[3])
print(seconds)
