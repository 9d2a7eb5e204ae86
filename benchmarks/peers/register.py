"""Normalize a brain and warp labels to its space: METHOD BRAIN TEMPLATE LABELS OUTPUT."""

import sys
import time
from pathlib import Path

method, brain, template, labels, output = sys.argv[1:]

if method == "greedy":
    import os

    from picsl_greedy import Greedy3D

    greedy, directory = Greedy3D(), Path(output).parent
    affine, inverse = directory / "affine.mat", directory / "inverse.nii"
    common = f"-threads {os.environ['ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS']} -V 0"
    pair = f"{common} -i {template} {brain}"
    start_time = time.perf_counter()
    greedy.execute(f"{pair} -a -dof 12 -ia-image-centers -m NCC 2x2x2 -n 100x50x0 -o {affine}")
    greedy.execute(
        f"{pair} -it {affine} -m NCC 2x2x2 -n 100x50x20 -o {directory / 'warp.nii'} -oinv {inverse}"
    )
    seconds = time.perf_counter() - start_time
    greedy.execute(f"{common} -rf {brain} -ri NN -rm {labels} {output} -r {affine},-1 {inverse}")
else:
    import ants

    fixed, moving = ants.image_read(template), ants.image_read(brain)
    start_time = time.perf_counter()
    registration = ants.registration(
        fixed,
        moving,
        "SyN",
        syn_metric="CC",
        syn_sampling=2,
        reg_iterations=(60, 40, 20),
        outprefix=str(Path(output).with_name("ants_")),
    )
    seconds = time.perf_counter() - start_time
    warped_labels = ants.apply_transforms(
        moving,
        ants.image_read(labels),
        registration["invtransforms"],
        "nearestNeighbor",
        whichtoinvert=[True, False],
    )
    ants.image_write(warped_labels, output)
print(seconds)
