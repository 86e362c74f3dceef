"""What the fused forms of ``gaussian.log_kernels`` and ``gaussian.log1p_squares`` are given.

Each row is centred on each mean before anything is multiplied, so float32 loses nothing to
clusters that are tight and far apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# With y the whitened row and c the constant: c − |y|² for a triangular or a diagonal whitener,
# or c Π (1 + y²) for a diagonal one.
TRIANGULAR, DIAGONAL, PRODUCT = range(3)


class Centred(NamedTuple):
    """``y = whitener (x − centre) + offset``, in the user's units and the dtype of ``x``.

    ``whiteners`` are ``K x D x D``, or ``K x 1 x D`` for diagonals. All are contiguous.
    """

    x: Tensor
    centres: Tensor
    whiteners: Tensor
    offsets: Tensor
    constants: Tensor


def centred(
    x: Tensor, origin: Tensor, scale: Tensor, means: Tensor, whiteners: Tensor, constants: Tensor
) -> Centred:
    """The offsets make up for the rounding of the centres to the dtype of ``x``."""
    centres = torch.addcmul(origin, means, scale).to(x.dtype)
    rounding = (centres - origin) / scale - means
    if whiteners.ndim == 3:
        offsets = (whiteners @ rounding[..., None])[..., 0]
    else:
        offsets, whiteners = whiteners * rounding, whiteners[:, None]
    tensors = x, centres, whiteners / scale, offsets, constants
    return Centred(*(tensor.to(x.dtype).contiguous() for tensor in tensors))
