"""Real heads with FreeSurfer labels, degradations of them, and Dice scores against the labels."""

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_app.imaging.grids import MARGIN_MM, crop_to_mask, reorient_to_ras
from bids_app.imaging.segmentation.masks import compute_t1w_mask
from bids_app.imaging.volume import Volume
from bids_app.io.images import read_volume

HEADS = ("aomic0001", "aomic0002", "mneecog")
CORTEX = [label for label in range(1001, 1036) if label != 1004]
WHITE_MATTER = (2, 41)
# The manually labeled heads and their ages. The constants were chosen on the first three.
MANUAL_HEAD_AGES = {
    "miccai1000": 20,
    "miccai1113": 54,
    "miccai1122": 75,
    "miccai1001": 25,
    "miccai1002": 22,
    "miccai1006": 34,
    "miccai1116": 61,
}
# The labels of the nuclei, in the order of `NUCLEUS_NAMES`.
MANUAL_NUCLEI = (60, 37, 58, 56, 30, 48, 32, 59, 36, 57, 55, 23, 47, 31)
FREESURFER_NUCLEI = (10, 11, 12, 13, 26, 17, 18, 49, 50, 51, 52, 58, 53, 54)
# FreeSurfer's label of each region of DK82, in order.
FREESURFER_LABELS = [
    *CORTEX,
    *FREESURFER_NUCLEI[:7],
    *(label + 1000 for label in CORTEX),
    *FREESURFER_NUCLEI[7:],
]


def read_head(data_directory, name):
    """Return a T1w, and FreeSurfer's aparc+aseg or the manual labels on its grid."""
    is_manual = name in MANUAL_HEAD_AGES
    directory = data_directory / "images" / ("manual_heads" if is_manual else "heads")
    labels = read_volume(directory / f"{name}_{'dseg' if is_manual else 'aparcaseg'}.nii.gz")
    return read_volume(directory / f"{name}_T1w.nii.gz"), labels.with_data(
        labels.data.astype(np.int16)
    )


def read_brain(data_directory, name):
    """Return a T1w, its brain mask and FreeSurfer's labels, cropped to the brain."""
    head, labels = map(reorient_to_ras, read_head(data_directory, name))
    mask = compute_t1w_mask(head)
    return tuple(crop_to_mask(volume, mask.data, MARGIN_MM) for volume in (head, mask, labels))


def compute_tissue_dice(tissue, aparc_aseg):
    """Return the Dice of gray and of white matter, excluding deep nuclei and the hindbrain."""
    cortex, white = aparc_aseg > 1000, np.isin(aparc_aseg, WHITE_MATTER)
    evaluation_mask = cortex | white | (aparc_aseg == 0)
    pairs = [((tissue == 2) & evaluation_mask, cortex), ((tissue == 3) & evaluation_mask, white)]
    return [
        2 * (actual & expected).sum() / (actual.sum() + expected.sum())
        for actual, expected in pairs
    ]


def to_dk82(aparc_aseg):
    """Renumber FreeSurfer's labels as DK82's."""
    lookup_table = np.zeros(max(FREESURFER_LABELS) + 1, np.uint8)
    lookup_table[FREESURFER_LABELS] = np.arange(1, 83)
    return lookup_table[aparc_aseg]


def to_nuclei(labels, nucleus_labels):
    """Renumber `nucleus_labels` from 1, and set all other labels to 0."""
    lookup_table = np.zeros(max(labels.max(), *nucleus_labels) + 1, np.uint8)
    lookup_table[list(nucleus_labels)] = np.arange(1, len(nucleus_labels) + 1)
    return lookup_table[labels]


def compute_dice(actual, expected, label_count):
    """Return the Dice of labels 1 to `label_count` between two arrays on one grid."""

    def count_voxels(labels):
        return np.bincount(labels[labels > 0], minlength=label_count + 1)[1 : label_count + 1]

    overlaps = count_voxels(actual[actual == expected])
    return 2 * overlaps / (count_voxels(actual) + count_voxels(expected))


def compute_mean_dice(regions, aparc_aseg):
    """Return the mean over DK82 of the Dice between two label arrays on one grid."""
    return float(compute_dice(regions.astype(np.uint8), to_dk82(aparc_aseg), 82).mean())


def rotate_head(head, labels, axis, degrees):
    """Rotate the head within its grid, about a world axis."""
    linear = head.voxel_to_world[:3, :3]
    rotation = Rotation.from_euler(axis, -degrees, degrees=True).as_matrix()
    matrix, center = np.linalg.inv(linear) @ rotation @ linear, np.argwhere(labels.data).mean(0)
    offset = center - matrix @ (np.array(head.data.shape) / 2)
    return tuple(
        volume.with_data(ndimage.affine_transform(volume.data, matrix, offset, order=order))
        for volume, order in [(head, 1), (labels, 0)]
    )


def shift_origin(head, labels, mm=100):
    """Move the origin."""
    shift = from_matvec(np.eye(3), np.full(3, mm / 3**0.5))
    return tuple(Volume(volume.data, shift @ volume.voxel_to_world) for volume in (head, labels))


def add_bias_field(head, labels):
    """Multiply by a strong bias field with linear, quadratic and surface-coil components."""
    center = np.argwhere(labels.data).mean(0)
    axes = np.ix_(*(np.arange(size) for size in head.data.shape))
    x, y, z = (
        (axis - origin) * mm / 80
        for axis, origin, mm in zip(axes, center, head.voxel_mm, strict=True)
    )
    coil = np.exp(-((x - 0.8) ** 2 + (y + 0.5) ** 2 + z**2) / 0.5)
    field = np.exp(0.4 * z + 0.4 * (x**2 + y**2 + z**2).clip(max=2) + 0.7 * coil)
    return head.with_data((head.data * field).astype(np.float32)), labels


def downsample_head(head, labels, factors=(2, 2, 2)):
    """Average blocks of voxels. Each block gets its most frequent label."""
    shape = np.array(head.data.shape) // factors

    def split_blocks(volume):
        data = volume.data[tuple(slice(size) for size in shape * factors)]
        split = data.reshape(np.column_stack([shape, factors]).ravel())
        return split.transpose(1, 3, 5, 0, 2, 4).reshape(-1, *shape)

    votes = split_blocks(labels)
    mode_indices = np.stack([(votes == vote).sum(0, np.uint8) for vote in votes]).argmax(0)
    grid = head.voxel_to_world @ from_matvec(np.eye(3) * factors, (np.array(factors) - 1) / 2)
    return Volume(split_blocks(head).mean(0), grid), Volume(
        np.take_along_axis(votes, mode_indices[None], 0)[0], grid
    )


def strip_skull(head, labels):
    """Remove all but the brain and one voxel around it."""
    closed = ndimage.minimum_filter(ndimage.maximum_filter(labels.data > 0, 7), 5)
    return head.with_data(head.data * closed), labels
