"""Networks of the built-in atlases, of a user's atlas, and of other pipelines' region names."""

import pandas as pd
import pytest

from bids_app.atlases import find_atlas, load_atlas
from bids_app.atlases.atlas import Atlas
from bids_app.atlases.parcellations import read_parcellation
from bids_app.atlases.templates import MNI_6, MNI_2009C
from bids_app.atlases.yeo_overlap import compute_network_overlap
from bids_app.statistics.networks import YEO_TABLE_PATH, assign_networks
from tests.atlases.builders import write_atlas

YEO_NETWORKS = {"Vis", "SomMot", "DorsAttn", "SalVentAttn", "Limbic", "Cont", "Default"}


def test_load_atlas_dk82_has_yeo_networks(tmp_path):
    table = load_atlas(find_atlas("DK82"), MNI_2009C, tmp_path).table
    networks = table.set_index("name")["network"]
    assert set(networks) == YEO_NETWORKS | {"subcortical"}
    names = ["L_pericalcarine", "R_postcentral", "L_isthmuscingulate", "R_hippocampus"]
    assert networks[names].tolist() == ["Vis", "SomMot", "Default", "subcortical"]
    assert assign_networks(table.drop(columns="network")).equals(table["network"])


def test_load_atlas_network_column_is_kept_and_completed_by_lobe(tmp_path):
    table = "index\tname\tNetwork\n3\tmotor L\thand\n40\tfluid\tn/a\n1007\tdeep R\t\n"
    source = find_atlas(str(write_atlas(tmp_path, table)), MNI_2009C)
    networks = load_atlas(source, MNI_2009C, tmp_path / "work").table["network"]
    assert networks.fillna("unknown").tolist() == ["hand", "unknown", "subcortical"]


def read_native_atlas(spec):
    """Read an atlas that is already in `MNI_6`, without the registration that finds its lobes."""
    source = find_atlas(spec)
    assert source.space == MNI_6
    labels, table = read_parcellation(source)
    return Atlas(source, labels, table.assign(network=assign_networks(table)))


def test_compute_network_overlap_hoaal132_equals_packaged_table(real_data):
    image = next(real_data.glob("images/atlases/*400Parcels*.nii.gz"))
    atlas, reference = map(read_native_atlas, ("HOAAL132", str(image)))
    expected = pd.read_table(YEO_TABLE_PATH).query("atlas == 'HOAAL132'")["network"]
    assert compute_network_overlap(atlas, reference)["network"].tolist() == expected.tolist()
    assert set(atlas.table["network"]) == YEO_NETWORKS | {"subcortical", "brainstem", "cerebellum"}


@pytest.mark.parametrize(
    ("cohort", "name", "expected"),
    [
        ("btc_tumour", "rh_precuneus", "Default"),
        ("abide1", "Left Cingulate Gyrus posterior", "Default"),
        ("cnp_adhd", "Thalamus_Left", "subcortical"),
        ("cni_adhd", "Precentral_L", "frontal"),
        ("nki196", "Left Inferior Temporal temporooccipital 1", "temporal"),
    ],
)
def test_assign_networks_real_cohort_assigns_every_named_region(real_data, cohort, name, expected):
    regions = pd.read_table(real_data / "cohorts" / cohort / "regions.tsv")
    networks = assign_networks(regions).set_axis(regions["name"])
    assert networks[name] == expected
    assert networks.drop("Unlabelled 3455", errors="ignore").notna().all()


def test_assign_networks_few_anatomical_names_assigns_none():
    names = ["L_FrontoParietal_1", "L_CinguloOperc_2", "L_Default_3", "L_precuneus"]
    assert assign_networks(pd.DataFrame({"name": names})).isna().all()
