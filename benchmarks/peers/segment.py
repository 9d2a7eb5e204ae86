"""Remove the bias field with N4 and find three classes with Atropos: HEAD MASK BRAIN TISSUE."""

import sys
import time

import ants

head, mask = map(ants.image_read, sys.argv[1:3])
start_time = time.perf_counter()
brain = ants.n4_bias_field_correction(head, mask)
tissue = ants.atropos(brain, mask, i="kmeans[3]", m="[0.2,1x1x1]", c="[5,0]")["segmentation"]
seconds = time.perf_counter() - start_time
ants.image_write(brain, sys.argv[3])
ants.image_write(tissue, sys.argv[4])
print(seconds)
