"""ReHo by junifer. Arguments: BOLD OUTPUT_NPY. Imports are not timed."""

import sys
import time
from pathlib import Path

import numpy as np
from junifer.markers.reho._junifer_reho import JuniferReHo

start_time = time.perf_counter()
image, _ = JuniferReHo().compute(Path(sys.argv[1]))
seconds = time.perf_counter() - start_time
np.save(sys.argv[2], image.get_fdata())
print(seconds)
