"""The family that suits a table, when the user names none."""

import torch
from torch import Tensor

from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.families import (
    Bernoulli,
    Categorical,
    Family,
    Gaussian,
    Product,
    ShapedGaussian,
    VonMisesFisher,
)
from torchbnp.families.columns import column_units, sample_index
from torchbnp.families.noise_shape import noise_shape
from torchbnp.families.von_mises_fisher import first_off_sphere
from torchbnp.inference.kmeans import kmeans
from torchbnp.inference.rows import make_generator
from torchbnp.inputs import Schema

_MOST_FULL_COLUMNS, _MOST_SHAPED_COLUMNS = 64, 2048
_MOST_GAPPY = 0.02  # the share of rows with gaps beyond which a shape is too slow
_ROWS, _CENTRES, _LLOYD_STEPS = 4096, (4, 16, 64), 5


def family_for(x: Tensor, schema: Schema, has_gaps: bool) -> Family:
    """One family for the numbers, one for the booleans and one for the categories."""
    for reason in schema.doubts.values():
        raise TypeError(reason)
    others = {*schema.labels, *schema.booleans}
    numeric = [position for position in range(schema.width) if position not in others]
    numbers: Family = Gaussian("full")
    if len(numeric) > _MOST_FULL_COLUMNS:
        numbers = _wide_family(x[:, numeric] if others else x, has_gaps)
    groups = [(numeric, numbers), (schema.booleans, Bernoulli()), (schema.labels, Categorical())]
    parts = {tuple(map(schema.key, columns)): family for columns, family in groups if columns}
    return Product(parts) if len(parts) > 1 else next(iter(parts.values()))


def _wide_family(x: Tensor, has_gaps: bool) -> Family:
    """A full covariance would cost too much, in time and in evidence."""
    sample = x[sample_index(x, _ROWS)]
    gappy = float(sample.isnan().any(1).double().mean())
    if x.shape[1] <= _MOST_SHAPED_COLUMNS and gappy <= _MOST_GAPPY and _has_shape(sample):
        return ShapedGaussian()
    is_unit = gappy < 1 and first_off_sphere(x, has_gaps) is None
    return VonMisesFisher() if is_unit else Gaussian("diag")


def _has_shape(x: Tensor) -> bool:
    """Whether correlations within clusters explain more than clusters alone do.

    Neighbours can mistake a narrow gap for a correlation, so k-means has its say: with and without
    the correlations whitened away.
    """
    units = column_units(x, None)
    z = units.standardize(x).nan_to_num(0, 0, 0)
    shape, is_correlated = noise_shape(z)
    if not is_correlated:
        return False
    plain, shaped = (_code_length(z, matrix) for matrix in (shape.diagonal().diag(), shape))
    return shaped < plain


def _code_length(z: Tensor, covariance: Tensor) -> float:
    """Nats a new row, up to a constant, under the best k-means clusters of that shape."""
    (rows, dim), root = z.shape, torch.linalg.cholesky(covariance)
    points, generator = z @ invert_tril(root).T, make_generator(0, z.device)
    lengths = []
    for count in {max(1, min(count, rows // 16)) for count in _CENTRES}:
        members = kmeans(points[None], z.new_ones(1, rows), (count,), _LLOYD_STEPS, generator)[0]
        sizes = members.sum(0)
        centres = members.T @ points / sizes.clamp(min=1)[:, None]
        variance = (points - members @ centres).square().mean() * (rows + count) / (rows - count)
        lengths.append(float(dim / 2 * variance.log() + torch.special.entr(sizes / rows).sum()))
    return min(lengths) + float(root.diagonal().log().sum())
