"""Whether a kernel may be evaluated in blocks: each entry must depend on its own two rows."""

import torch
from gpytorch import kernels
from gpytorch.utils.grid import ScaleToBounds
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from torchbnp.gp.gram import require_matrices
from torchbnp.gp.rows import Called, Rows, Table

_WHOLE_KERNELS = (kernels.GridKernel, kernels.InducingPointKernel)
_WHOLE_IN_TRAINING = (_BatchNorm, _DropoutNd, ScaleToBounds)
_WHOLE_ARRAYS = 6  # a rough count of the N x N arrays that autograd then keeps
_PROBE_ROWS = 8


def is_pairwise(rows: Rows) -> bool:
    return all(map(_is_pairwise, rows.called))


def sliceable(rows: Rows) -> Rows:
    """``rows`` if they are pairwise, and otherwise their matrix, evaluated whole."""
    if is_pairwise(rows):
        return rows
    require_matrices(_WHOLE_ARRAYS, len(rows), rows.tensors[0].device)
    for factor in rows.called:
        for module in factor.kernel.modules():
            if isinstance(module, _WHOLE_KERNELS):
                module._clear_cache()  # in eval mode they keep matrices of older hyperparameters
    return Rows.tabulated(rows.covariance(rows))


def _is_pairwise(factor: Called) -> bool:
    if isinstance(factor.kernel, Table):
        return True
    modules = list(factor.kernel.modules())
    for module in modules:
        if isinstance(module, _WHOLE_KERNELS):
            return False
        if module.training and isinstance(module, _WHOLE_IN_TRAINING):
            return False
    if all(type(module).__module__.startswith("gpytorch.") for module in modules):
        return True
    return _agrees_in_blocks(Rows.of(factor))


@torch.no_grad()
def _agrees_in_blocks(rows: Rows) -> bool:
    """Try a stranger's kernel on a few neighbouring and a few scattered rows."""
    sample = rows[:_PROBE_ROWS].extended(rows[:: max(1, len(rows) // _PROBE_ROWS)])
    whole = sample.covariance(sample)
    cut = len(sample) // 3 + 1
    blocks = torch.cat([sample[:cut].covariance(sample), sample[cut:].covariance(sample)])
    return bool((blocks - whole).abs().max() <= 1e-9 * whole.abs().max())
