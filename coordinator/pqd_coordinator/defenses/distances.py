"""Distances and angles between the sites' updates."""

import numpy as np

from pqd_shared.arrays import Floats, Updates

_BLOCK_WEIGHTS = 4096  # Blocks are converted to float64, which separates near-duplicates, one at a time.


def compute_inner_products(rows: Updates) -> Floats:
    products = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _BLOCK_WEIGHTS):
        block = rows[:, start : start + _BLOCK_WEIGHTS].astype(np.float64)
        products += block @ block.T
    return products


def compute_squared_distances(rows: Updates) -> Floats:
    products = compute_inner_products(rows)
    squares = np.diag(products)
    distances: Floats = np.maximum(squares[:, None] + squares - 2 * products, 0)
    return distances


def compute_cosines(rows: Updates) -> Floats:
    """Return the pairwise cosine similarity of `rows`. It is 0 for a row of zeros."""
    products = compute_inner_products(rows)
    norms = np.sqrt(np.diag(products)) + 1e-30
    cosines: Floats = products / norms / norms[:, None]
    return cosines


def compute_principal_components(rows: Updates, count: int) -> Floats:
    """Return the projections of `rows` onto their first `count` principal components."""
    variances, directions = np.linalg.eigh(compute_inner_products(rows - rows.mean(axis=0)))
    projections: Floats = (directions * np.sqrt(np.maximum(variances, 0)))[:, ::-1][:, :count]
    return projections
