"""Fused CPU forms of the functions in ``gaps.py``, by Gaussian elimination of each row's gaps."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import NARROW, aligned_zeros, load, splat, store
from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]
_LANES = NARROW // 8
_LEAST_PIVOT = 1e-15  # of its diagonal entry; anything less is rounding error


def marginal_forms(z: Tensor, means: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    batch, count = torch.broadcast_shapes(z.shape[:-2], means.shape[:-2]), means.shape[-2]
    padded = torch.arange(count + -count % _LANES).clamp(max=count - 1)
    means, precisions = (
        _flat(part, batch, 2)[:, padded].unflatten(1, (-1, _LANES)).mT.contiguous()
        for part in (means, precisions.flatten(-2))
    )
    out = z.new_empty(2, batch.numel(), z.shape[-2], len(padded))
    run_parallel(_forms, *_rows(z, batch), means.numpy(), precisions.numpy(), out.numpy())
    distances, log_dets = out.view(2, *batch, *out.shape[2:])[..., :count]
    return distances, log_dets


def completed_moments(z: Tensor, means: Tensor, precisions: Tensor, weights: Tensor) -> Tensor:
    """From ``... x K x N`` weights, all but the counts. Zero weights cost no arithmetic."""
    batch, (count, dim) = weights.shape[:-2], means.shape[-2:]
    arrays = _flat(means, batch, 2), _flat(precisions, batch, 3), _flat(weights, batch, 2)
    out = z.new_zeros(batch.numel(), count, dim + dim * dim + 1)
    run_parallel(_moments, *_rows(z, batch), *(a.numpy() for a in arrays), out.numpy())
    return out.view(*batch, count, -1)


def mixed_conditionals(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Takes rows, means and precisions with no batch dimension, then shares and widenings."""
    z = tensors[0]
    mean, variance = z.nan_to_num().contiguous(), z.new_zeros(z.shape)
    arrays = (tensor.contiguous().numpy() for tensor in (*tensors, mean, variance))
    run_parallel(_mix, tuple(arrays))
    return mean, variance


def _flat(tensor: Tensor, batch: torch.Size, own: int) -> Tensor:
    shape = tensor.shape[-own:]
    return tensor.expand(*batch, *shape).reshape(-1, *shape).contiguous()


def _rows(z: Tensor, batch: torch.Size) -> tuple[Array, Array]:
    """The distinct sets of rows, and the set of each member of the batch."""
    sets = torch.arange(z.shape[:-2].numel()).view(z.shape[:-2]).expand(batch).flatten()
    return _flat(z, z.shape[:-2], 2).numpy(), sets.contiguous().numpy()


@njit(cache=True, inline="always")
def _partition(row: Array, observed: Array, missing: Array) -> int:
    gaps = 0
    for j in range(len(row)):
        is_gap = row[j] != row[j]
        observed[j - gaps], missing[gaps] = j, j
        gaps += is_gap
    return gaps


@njit(cache=True, parallel=True)
def _forms(threads: int, z: Array, sets: Array, means: Array, matrices: Array, out: Array) -> None:
    if threads == 1:
        _forms_part(np.int64(0), threads, z, sets, means, matrices, out)
    else:
        for part in prange(threads):
            _forms_part(np.int64(part), threads, z, sets, means, matrices, out)


@njit(cache=True, error_model="numpy")
def _forms_part(
    part: Any, parts: int, z: Array, sets: Array, means: Array, matrices: Array, out: Array
) -> None:
    """Each lane is a component. The form is the last pivot of ``[[P_mm, b], [bᵀ, rᵀ P_oo r]]``."""
    _, rows, dim = z.shape
    observed, missing = np.empty(dim, np.int64), np.empty(dim, np.int64)
    offsets = aligned_zeros(dim * _LANES, np.float64)
    work = aligned_zeros((dim + 1) ** 2 * _LANES, np.float64)
    gains, product, logs = np.empty(_LANES), np.empty(_LANES), np.empty(_LANES)
    for job in range(len(sets) * means.shape[1]):
        b, panel = divmod(job, means.shape[1])
        mean, matrix = means[b, panel], matrices[b, panel]
        for n in range(rows * part // parts, rows * (part + 1) // parts):
            row = z[sets[b], n]
            gaps = _partition(row, observed, missing)
            stride = (gaps + 1) * _LANES
            form = splat(0.0, NARROW)
            for i in range(dim - gaps):
                offset = splat(row[observed[i]], NARROW) - load(mean, observed[i] * _LANES, NARROW)
                store(offsets, i * _LANES, offset)
                at = observed[i] * dim
                slope = load(matrix, (at + observed[i]) * _LANES, NARROW) * offset * 0.5
                for j in range(i):
                    entry = load(matrix, (at + observed[j]) * _LANES, NARROW)
                    slope = slope + entry * load(offsets, j * _LANES, NARROW)
                form = form + slope * offset
            store(work, gaps * stride + gaps * _LANES, form * 2.0)
            for i in range(gaps):
                at, slope = missing[i] * dim, splat(0.0, NARROW)
                for j in range(dim - gaps):
                    entry = load(matrix, (at + observed[j]) * _LANES, NARROW)
                    slope = slope + entry * load(offsets, j * _LANES, NARROW)
                store(work, gaps * stride + i * _LANES, slope)
                for j in range(i + 1):
                    entry = load(matrix, (at + missing[j]) * _LANES, NARROW)
                    store(work, i * stride + j * _LANES, entry)

            product[:], logs[:] = 1.0, 0.0
            for p in range(gaps):
                for lane in range(_LANES):
                    least = _LEAST_PIVOT * matrix[missing[p] * (dim + 1), lane]
                    pivot = max(work[np.uint64(p * stride + p * _LANES + lane)], least)
                    gains[lane], product[lane] = 1 / pivot, product[lane] * pivot
                if p % 8 == 7 or p == gaps - 1:  # before the product can overflow
                    for lane in range(_LANES):
                        logs[lane], product[lane] = logs[lane] + np.log(product[lane]), 1.0
                for i in range(p + 1, gaps + 1):
                    factor = load(work, i * stride + p * _LANES, NARROW) * load(gains, 0, NARROW)
                    for j in range(p + 1, i + 1):
                        at = i * stride + j * _LANES
                        other = load(work, j * stride + p * _LANES, NARROW)
                        store(work, at, load(work, at, NARROW) - factor * other)
            for lane in range(_LANES):
                k = np.uint64(panel * _LANES + lane)
                out[0, b, n, k] = max(work[np.uint64(gaps * stride + gaps * _LANES + lane)], 0.0)
                out[1, b, n, k] = logs[lane]


@njit(cache=True, parallel=True)
def _moments(
    threads: int, z: Array, sets: Array, means: Array, matrices: Array, weights: Array, out: Array
) -> None:
    if threads == 1:
        _moments_part(np.int64(0), threads, z, sets, means, matrices, weights, out)
    else:
        for part in prange(threads):
            _moments_part(np.int64(part), threads, z, sets, means, matrices, weights, out)


@njit(cache=True, error_model="numpy")
def _moments_part(
    part: Any, parts: int, z: Array, sets: Array, means: Array, matrices: Array, weights: Array,
    out: Array,
) -> None:  # fmt: skip
    _, rows, dim = z.shape
    observed, missing = np.empty(dim, np.uint32), np.empty(dim, np.uint32)
    filled, work = np.empty(dim), np.empty((dim, dim + 1))
    for job in range(part, len(sets) * means.shape[1], parts):
        b, k = divmod(job, means.shape[1])
        mean, matrix, total = means[b, k], matrices[b, k], out[b, k]
        second = total[dim:-1].reshape(dim, dim)
        for n in range(rows):
            weight = weights[b, k, n]
            if weight == 0:
                continue
            row = z[sets[b], n]
            gaps = _partition(row, observed, missing)
            for j in range(dim):
                filled[j] = row[j]
            total[-1] += weight * _solve(row, mean, matrix, observed, missing, gaps, work)
            for i in range(gaps):
                filled[missing[i]] = mean[missing[i]] - work[i, gaps]
                for j in range(gaps):
                    second[missing[i], missing[j]] += weight * (work[i, j] + work[j, i]) / 4
            for i in range(dim):
                weighted = weight * filled[i]
                total[i] += weighted
                for j in range(dim):
                    second[i, j] += weighted * filled[j]


@njit(cache=True, parallel=True)
def _mix(threads: int, arrays: Any) -> None:
    if threads == 1:
        _mix_part(np.int64(0), threads, arrays)
    else:
        for part in prange(threads):
            _mix_part(np.int64(part), threads, arrays)


@njit(cache=True, error_model="numpy")
def _mix_part(part: Any, parts: int, arrays: Any) -> None:
    """The components are pooled one by one, by Welford's update."""
    z, means, matrices, shares, widenings, mean, variance = arrays
    rows, dim = z.shape
    observed, missing = np.empty(dim, np.uint32), np.empty(dim, np.uint32)
    work = np.empty((dim, dim + 1))
    for n in range(rows * part // parts, rows * (part + 1) // parts):
        row, total = z[n], 0.0
        gaps = _partition(row, observed, missing)
        for k in range(len(means)):
            share = shares[n, k]
            if share == 0:
                continue
            _solve(row, means[k], matrices[k], observed, missing, gaps, work)
            before, total = total, total + share
            for i in range(gaps):
                j = missing[i]
                step = means[k, j] - work[i, gaps] - mean[n, j]
                mean[n, j] += step * (share / total)
                own = widenings[n, k] * work[i, i] / 2
                variance[n, j] += share * (own + step * step * (before / total))


@njit(cache=True, error_model="numpy", inline="always")
def _solve(
    row: Array, mean: Array, matrix: Array, observed: Array, missing: Array, gaps: int, work: Array
) -> float:
    """Leave ``[P_mm⁻¹, P_mm⁻¹ b]`` in ``work``, by Gauss–Jordan, and return ``log|P_mm|``."""
    for i in range(gaps):
        slope = 0.0
        for j in range(len(row) - gaps):
            column = observed[j]
            slope += matrix[missing[i], column] * (row[column] - mean[column])
        work[i, gaps] = slope
        for j in range(gaps):
            work[i, j] = matrix[missing[i], missing[j]]

    product, log_det = 1.0, 0.0
    for p in range(gaps):
        pivot = max(work[p, p], _LEAST_PIVOT * matrix[missing[p], missing[p]])
        product *= pivot
        if p % 8 == 7 or p == gaps - 1:
            log_det += np.log(product)
            product = 1.0
        work[p, p], gain = 1.0, 1 / pivot
        for j in range(gaps + 1):
            work[p, j] *= gain
        for i in range(gaps):
            if i != p:
                factor, work[i, p] = work[i, p], 0.0
                for j in range(gaps + 1):
                    work[i, j] -= factor * work[p, j]
    return log_det
