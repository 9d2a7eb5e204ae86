"""Tracking and connectome construction, on synthetic fiber fields."""

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial import cKDTree

from bids_app.diffusion.connectome import SEARCH_RADIUS_MM, ConnectomeAccumulator
from bids_app.diffusion.fibers import Fibers
from bids_app.diffusion.propagation import MAX_GRAY_STEPS, TrackingTissue
from bids_app.diffusion.stopping_map import build_stopping_map
from bids_app.diffusion.tracking import (
    DISPERSION_SCALE,
    Streamlines,
    build_tracking_field,
    iterate_streamline_batches,
    track_streamlines,
)
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume
from bids_app.io.tractograms import write_tractogram

BOX = Volume(np.ones((60, 21, 21), bool), np.eye(4))
VOXELS = np.argwhere(BOX.data)


def make_field(slabs=(), dispersion=0.0, random_seed=0):
    """Seed the center of a box of fibers along x. `slabs` pairs x slices with tissue labels."""
    count = len(VOXELS)
    axes = np.tile([1.0, 0, 0], (count, 1, 1)) * np.resize([1, -1], count)[:, None, None]
    fibers = Fibers(axes, np.ones((count, 1)), np.full((count, 1), dispersion))
    stopping_map = np.full(BOX.data.shape, TrackingTissue.WHITE)
    for x_slice, label in slabs:
        stopping_map[x_slice] = label
    seed_mask = (np.abs(VOXELS - [30, 10, 10]) <= 1).all(axis=1)
    return build_tracking_field(BOX, fibers, seed_mask, BOX.with_data(stopping_map), random_seed)


def track_endpoint_x(field):
    return np.sort(np.rint(track_streamlines(field, np.arange(200), 200).ends[..., 0]), axis=1)


def make_streamlines(pairs, steps):
    return Streamlines(np.array(pairs, np.float32), np.array(steps), *np.ones((2, len(steps))))


def test_track_streamlines_gray_matter_terminates_both_halves():
    ends = track_endpoint_x(
        make_field([(np.s_[:10], TrackingTissue.GRAY), (np.s_[50:], TrackingTissue.GRAY)])
    )
    np.testing.assert_allclose(
        ends.mean(axis=0), [10 - MAX_GRAY_STEPS, 49 + MAX_GRAY_STEPS], atol=0.1
    )
    assert len(ends) == 200


def test_track_streamlines_thin_gray_matter_is_crossed_until_image_edge():
    assert (
        track_endpoint_x(make_field([(np.s_[40], TrackingTissue.GRAY)])).tolist()
        == [[-1, 60]] * 200
    )


def test_track_streamlines_csf_rejects_unless_entered_from_gray_matter():
    assert len(track_endpoint_x(make_field([(np.s_[50:], TrackingTissue.CSF)]))) == 0
    through_cortex = make_field(
        [(np.s_[49], TrackingTissue.GRAY), (np.s_[50:], TrackingTissue.CSF)]
    )
    assert track_endpoint_x(through_cortex)[:, 1].tolist() == [50] * 200


def test_track_streamlines_under_10_mm_is_rejected():
    field = make_field([(np.s_[:27], TrackingTissue.END), (np.s_[34:], TrackingTissue.END)])
    assert len(track_endpoint_x(field)) == 0


def test_track_streamlines_dispersion_gives_unbiased_random_walk():
    ends = track_streamlines(make_field(dispersion=0.1), np.arange(5000), 5000).ends
    lateral_offsets = (ends[:, 1] - ends[:, 0])[:, 1:]
    np.testing.assert_allclose(
        lateral_offsets.std(axis=0), DISPERSION_SCALE * 0.1 * np.sqrt(60), rtol=0.1
    )
    np.testing.assert_allclose(lateral_offsets.mean(axis=0), 0, atol=0.08)


def test_iterate_streamline_batches_result_depends_only_on_random_seed():
    def track_endpoints(thread_count, keep_points, random_seed=0):
        field = make_field(dispersion=0.2, random_seed=random_seed)
        return np.concatenate(
            [
                batch.ends
                for batch in iterate_streamline_batches(field, 9000, thread_count, keep_points)
            ]
        )

    np.testing.assert_array_equal(track_endpoints(1, False), track_endpoints(3, True))
    assert not np.array_equal(track_endpoints(1, False), track_endpoints(1, False, random_seed=1))


def test_write_tractogram_batches_round_trip_through_nibabel(tmp_path):
    batches = list(
        iterate_streamline_batches(make_field(dispersion=0.2), 5000, 1, keep_points=True)
    )
    write_tractogram(tmp_path / "tracks.tck", (batch.points for batch in batches))
    file = nib.streamlines.load(tmp_path / "tracks.tck")
    ends = np.concatenate([batch.ends for batch in batches])
    assert int(file.header["count"]) == len(ends) == 5000
    np.testing.assert_array_equal([line[[0, -1]] for line in file.streamlines], ends)
    length = np.linalg.norm(np.diff(file.streamlines[-1], axis=0), axis=1).sum()
    assert length == pytest.approx(batches[-1].steps[-1], rel=0.15)


def test_build_stopping_map_high_fa_overrides_tissue_label():
    cases = [
        (Tissue.WHITE, 0.2, 0.2, TrackingTissue.WHITE),
        (Tissue.WHITE, 0.05, 0.2, TrackingTissue.END),
        (Tissue.WHITE, 0.02, 0.33, TrackingTissue.WHITE),  # three fibers at right angles
        (Tissue.GRAY, 0.25, 0.3, TrackingTissue.GRAY),
        (Tissue.GRAY, 0.6, 0.8, TrackingTissue.WHITE),
        (Tissue.CSF, 0.05, 0, TrackingTissue.CSF),
        (Tissue.CSF, 0.6, 0.8, TrackingTissue.WHITE),
    ]
    tissue, fa, fractions, expected = np.array(cases, np.float32).T
    mask = Volume(np.ones((len(cases), 1, 1), bool), np.eye(4))
    fibers = Fibers(np.empty(0), fractions[:, None], np.empty(0))
    stopping_map = build_stopping_map(mask.with_data(tissue[:, None, None]), mask, fa, fibers)
    assert stopping_map.data.ravel().tolist() == expected.tolist()


def test_connectome_accumulator_small_example_matches_manual_calculation():
    labels = np.zeros((30, 2, 2), np.int32)
    labels[0], labels[10:13], labels[29] = 7, 2, 40
    connectome = ConnectomeAccumulator(
        Volume(labels, np.diag([2.0, 2, 2, 1])), np.array([2, 5, 7, 40])
    )
    in_7, near_2, in_40, unassigned = [0, 0, 0], [28, 0, 0], [58, 0, 0], [30, 0, 0]
    connectome.add_streamlines(
        make_streamlines([[in_7, near_2], [near_2, in_7], [in_7, in_7]], [20, 30, 99])
    )
    connectome.add_streamlines(make_streamlines([[in_40, in_7], [unassigned, in_7]], [60, 99]))
    assert connectome.counts.tolist() == [[0, 0, 2, 0], [0, 0, 0, 0], [2, 0, 0, 1], [0, 0, 1, 0]]
    assert connectome.mean_length[2].tolist() == [25, 0, 0, 60]
    np.testing.assert_allclose(connectome.density[2], [2 / 64, 0, 0, 1 / 32])
    fov_mask = np.indices(labels.shape)[0] < 11
    np.testing.assert_allclose(connectome.compute_coverage(fov_mask), [1 / 3, np.nan, 1, 0])


@pytest.mark.parametrize("voxel_mm", [(1, 1, 1), (1, 1.5, 2.5)])
def test_assign_nodes_within_search_radius_matches_kd_tree(voxel_mm):
    rng = np.random.default_rng(0)
    labels = np.zeros((20, 20, 20), np.int32)
    labels.flat[rng.choice(labels.size, 30, replace=False)] = np.arange(1, 31)
    points = np.argwhere(labels >= 0) * voxel_mm
    sites = np.array([np.argwhere(labels == label)[0] for label in range(1, 31)]) * voxel_mm
    nearest = cKDTree(sites).query(points)[0]
    connectome = ConnectomeAccumulator(Volume(labels, np.diag([*voxel_mm, 1.0])), np.arange(1, 31))
    nodes = connectome.assign_nodes(points)
    np.testing.assert_array_equal(nodes > 0, nearest <= SEARCH_RADIUS_MM)
    distances = np.linalg.norm(points - sites[nodes.astype(int) - 1], axis=1)
    np.testing.assert_allclose(distances[nodes > 0], nearest[nodes > 0])


def test_assign_nodes_equidistant_points_favor_neither_hemisphere():
    labels = np.zeros((3, 60, 60), np.int32)
    labels[0], labels[2] = 1, 2
    connectome = ConnectomeAccumulator(Volume(labels, np.eye(4)), np.array([1, 2]))
    assert np.mean(connectome.assign_nodes(np.argwhere(labels == 0)) == 1) == pytest.approx(
        0.5, abs=0.06
    )
