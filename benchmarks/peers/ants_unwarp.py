"""ANTs' SyN along the second axis, as in fMRIPrep's correction without a field map.

Arguments: EPI T1W_BRAIN DISPLACEMENT, with both images on one grid and rigidly aligned.
"""

import sys
import time

import ants


def estimate_warp(reference, brain):
    """Return the transform files that sample `reference` at the undistorted points of `brain`."""
    return ants.registration(
        brain, reference, "SyNOnly", initial_transform="identity", restrict_transformation=(0, 1, 0)
    )["fwdtransforms"]


if __name__ == "__main__":
    start_time = time.perf_counter()
    warp_path = estimate_warp(*map(ants.image_read, sys.argv[1:3]))[0]
    seconds = time.perf_counter() - start_time
    ants.image_write(ants.split_channels(ants.image_read(warp_path))[1], sys.argv[3])
    print(seconds)
