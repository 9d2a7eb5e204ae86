"""ANTs' motion correction to the first volume. Arguments: BOLD MATRICES."""

import sys
import time

import ants
import numpy as np


def read_matrix(files):
    """Return the 4 x 4 matrix from the first volume to this one, in ITK's LPS coordinates."""
    transform = ants.read_transform(files[0])
    images = np.array([transform.apply_to_point(point) for point in np.eye(4, 3)])
    return np.vstack([np.column_stack([*(images[:3] - images[3]), images[3]]), [0, 0, 0, 1]])


start_time = time.perf_counter()
series = ants.image_read(sys.argv[1])
corrected = ants.motion_correction(series, ants.slice_image(series, axis=3, idx=0))
seconds = time.perf_counter() - start_time
np.save(sys.argv[2], [read_matrix(files) for files in corrected["motion_parameters"]])
print(seconds)
