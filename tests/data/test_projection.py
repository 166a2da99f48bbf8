import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from dpzv.data.projection import principal_axes


def test_principal_axes_are_scikit_learns_scaled_to_mean_variance_one():
    matrix = load_digits().data.astype(np.float32)
    mean, axes = principal_axes(matrix, 5)
    cosines = PCA(5).fit(matrix).components_ @ (axes / np.linalg.norm(axes, axis=0))
    assert np.allclose(np.abs(cosines), np.eye(5), atol=1e-3)
    assert ((matrix - mean) @ axes).var(0).mean() == pytest.approx(1)
