"""The location, spread and resolution of numeric columns. Weights are positive, gaps NaN."""

import torch
from torch import Tensor

from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaussian import Units

SLIGHT_VARIANCE = 1e-6  # for a column with too few values to show a step
_CONTINUOUS_VARIANCE = 1e-30, 1e-9
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**14, 2**23


def column_units(x: Tensor, weights: Tensor | None) -> Units:
    """Each column's median and standard deviation, which is exactly 0 for a constant.

    The origin changes no result, but precision is best near it, so outliers must not move it.
    """
    step = rows_per_chunk(x.shape[1], x.device)
    low, high = x.amin(0), x.amax(0)
    if has_gaps := bool(low.isnan().any()):
        low = torch.stack([part.nan_to_num(torch.inf).amin(0) for part in x.split(step)]).amin(0)
        high = torch.stack([part.nan_to_num(-torch.inf).amax(0) for part in x.split(step)]).amax(0)
        low, high = low.where(low.isfinite(), 0), high.where(high.isfinite(), 0)
    origin = x[sample_index(x)].nanmedian(0).values
    origin = origin.where(~origin.isnan(), low).double()
    span = high.double() - low.double()  # squares of shares of it stay in range
    if span.isinf().any():
        raise ValueError(f"the range of column {int(span.argmax())} overflows float64; rescale it")
    gain = span.reciprocal().where(span > 1e-280, 0)
    total, first, second = origin.new_zeros(3, len(origin))
    for start in range(0, len(x), step):
        rows = (x[start : start + step] - origin).mul_(gain)
        shares = rows.new_ones(len(rows)) if weights is None else weights[start : start + step]
        total = total + (shares @ rows.isfinite().double() if has_gaps else shares.sum())
        rows = rows.nan_to_num_() if has_gaps else rows
        first, second = first + shares @ rows, second + shares @ rows.square_()
    variance = (second / total - (first / total).square()).nan_to_num().clamp(min=0)
    return Units(origin, span * variance.sqrt())


def rounding_variance(x: Tensor, weights: Tensor | None, scale: Tensor) -> Tensor:
    """The variance ``δ²/12`` of rounding each column to its step ``δ``, in units of ``scale``.

    The step is the median gap between distinct values, times the share of rows that are ties.
    A continuous column has no ties, and gets only what keeps a copy of it well conditioned.
    """
    index = sample_index(x)
    rows = x[index].double()
    other = rows[(rows != rows[0]).any(1).byte().argmax()]
    if ((rows == rows[0]).all(1) | (rows == other).all(1)).all():  # two points make no grid
        return torch.full_like(scale, SLIGHT_VARIANCE)
    gaps = rows.T.contiguous().sort().values.diff()
    variance = (gaps.where(gaps > 0, torch.nan).nanmedian(1).values / scale).square() / 12
    seen = rows.isfinite().double()
    count = seen.sum(0) if weights is None else weights[index].clamp(min=1) @ seen
    ties = 1 - (1 + (gaps > 0).sum(1).double()) / count
    least = variance.clamp(*_CONTINUOUS_VARIANCE)
    return (variance * ties.square()).maximum(least).nan_to_num(SLIGHT_VARIANCE)


def sample_index(x: Tensor, most: int = _SAMPLE_ROWS) -> Tensor:
    """A bounded set of rows, at multiples of the golden ratio, which follow no period in them."""
    most = min(most, 256 + _SAMPLE_CELLS // x.shape[1])
    if len(x) <= most:
        return torch.arange(len(x), device=x.device)
    steps = torch.arange(most, dtype=torch.float64, device=x.device)
    return ((steps * 0.6180339887498949).frac() * len(x)).long().unique()


def fine_rounding(rounding: Tensor, mass: Tensor | int) -> Tensor:
    """What is left of the rounding variance once the components have been found."""
    return (rounding / mass).clamp(min=SLIGHT_VARIANCE).minimum(rounding)
