"""Register each diffusion volume rigidly to the first with ANTs. Arguments: DWI OUTPUT."""

import sys
import time

import ants

series = ants.image_read(sys.argv[1])
start_time = time.perf_counter()
corrected = ants.motion_correction(series, ants.slice_image(series, axis=3, idx=0))
seconds = time.perf_counter() - start_time
ants.image_write(corrected["motion_corrected"], sys.argv[2])
print(seconds)
