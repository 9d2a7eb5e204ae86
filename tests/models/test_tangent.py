import numpy as np
import torch
from scipy.linalg import fractional_matrix_power, logm

from bids_app.models.matrices import matrix_to_vector, stack_fc, vector_to_matrix
from bids_app.models.tangent import TangentSpace
from tests.models.cohorts import N_REGIONS, make_scans

FC = stack_fc(make_scans(np.ones(6), n_volumes=8), "cpu")  # fewer volumes than regions
SPACE = TangentSpace(FC.mean(0), 0.1)


def shrink(fc):
    return 0.9 * fc.double().numpy() + 0.1 * np.eye(N_REGIONS)


def test_embed_equals_logarithm_of_whitened_matrix():
    whitening = fractional_matrix_power(shrink(SPACE.mean), -0.5)
    expected = logm(whitening @ shrink(FC[0]) @ whitening)
    np.testing.assert_allclose(
        SPACE.embed(FC)[0], expected[np.triu_indices(N_REGIONS, 1)], atol=1e-4
    )


def test_impute_missing_regions_keeps_precision_rows_of_mean():
    fc = FC.clone()
    fc[0, :2], fc[0, :, :2] = torch.nan, torch.nan
    fc[0].fill_diagonal_(1)
    imputed = SPACE.impute(fc)[0].numpy()
    np.testing.assert_allclose(imputed[2:, 2:], shrink(FC[0])[2:, 2:], atol=1e-5)
    # A region's row of the precision matrix is its regression on the others.
    precisions = np.linalg.inv([imputed, shrink(SPACE.mean)])
    np.testing.assert_allclose(precisions[0, :2], precisions[1, :2], atol=1e-3)


def test_embed_indefinite_fc_is_finite():
    assert torch.linalg.eigvalsh(FC.sign()).min() < -1
    assert SPACE.embed(FC.sign()).isfinite().all()


def test_vector_to_matrix_inverts_matrix_to_vector():
    torch.testing.assert_close(vector_to_matrix(matrix_to_vector(FC)), FC - torch.eye(N_REGIONS))
