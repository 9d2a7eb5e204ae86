"""Image containers. World coordinates are RAS+ millimeters throughout the package."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

CHUNK_VOXELS = 2**24  # 64 MB of float32: bounds memory use independently of the run length


@dataclass(frozen=True)
class Volume:
    """A 3D image.

    Attributes
    ----------
    data : ndarray, shape (x, y, z)
        Voxel values, in any orientation.
    voxel_to_world : ndarray, shape (4, 4)
        Affine from voxel indices to RAS+ millimeters, as in nibabel.

    Examples
    --------
    >>> Volume(np.zeros((4, 4, 4)), np.diag([2.0, 2.0, 3.0, 1.0])).voxel_mm
    array([2., 2., 3.])
    """

    data: np.ndarray
    voxel_to_world: np.ndarray

    @property
    def voxel_mm(self) -> np.ndarray:
        """The voxel size along each axis."""
        return np.linalg.norm(self.voxel_to_world[:3, :3], axis=0)

    def with_data(self, data: np.ndarray) -> Self:
        """Return a volume with `data` on the same grid."""
        return type(self)(data, self.voxel_to_world)


@dataclass(frozen=True)
class Series:
    """A 4D image that is read in chunks.

    Attributes
    ----------
    read : callable
        `read(start, stop)` returns float32 (volumes, x, y, z). Sequential reads of a gzip file are
        fastest.
    volume_count : int
        Number of volumes.
    shape : tuple of int
        Shape of one volume.
    voxel_to_world : ndarray, shape (4, 4)
        Affine from voxel indices to RAS+ millimeters.
    """

    read: Callable[[int, int], np.ndarray]
    volume_count: int
    shape: tuple[int, ...]
    voxel_to_world: np.ndarray

    @classmethod
    def from_array(cls, data: np.ndarray, voxel_to_world: np.ndarray) -> Self:
        """Wrap a (volumes, x, y, z) array."""
        data = data.astype(np.float32, copy=False)
        return cls(lambda start, stop: data[start:stop], len(data), data.shape[1:], voxel_to_world)

    def iterate_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the slice of volume indices and the data of each chunk."""
        step = max(1, CHUNK_VOXELS // int(np.prod(self.shape)))
        for start in range(0, self.volume_count, step):
            stop = min(start + step, self.volume_count)
            yield slice(start, stop), self.read(start, stop)
