"""Streamlines in MRtrix's `.tck` format, written a batch at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bids_app.io.files import write_atomically

HEADER = "mrtrix tracks\ndatatype: Float32LE\ncount: {count:010d}\nfile: . {offset}\nEND\n"
HEADER_BYTES = 128


def write_tractogram(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Write streamlines to a `.tck` file.

    Parameters
    ----------
    path : Path
        The output file.
    batches : iterable of ndarray
        Arrays of shape (n_points, 3) in RAS+ world coordinates (mm). A row of NaN ends each
        streamline.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        count = 0
        file.seek(HEADER_BYTES)
        for points in batches:
            file.write(points.astype("<f4").tobytes())
            count += np.isnan(points[:, 0]).sum()
        file.write(np.full(3, np.inf, "<f4").tobytes())
        file.seek(0)
        file.write(HEADER.format(count=count, offset=HEADER_BYTES).encode())


def write_streamline_weights(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Write one weight per line, as MRtrix3's `-tck_weights_in` reads them."""
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        for weights in batches:
            file.write("%.5g\n" * len(weights) % tuple(weights.tolist()))
