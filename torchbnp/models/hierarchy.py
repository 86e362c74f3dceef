"""Joining components into clusters by how much they overlap."""

import math

import torch
from torch import Tensor


def overlap_linkage(log_products: Tensor) -> Tensor:
    """Average linkage of components on their overlap, in SciPy's format.

    The overlap of components ``j`` and ``k`` is the cosine between their responsibilities,
    ``E r_j r_k / √(E r_j² E r_k²)``, and a join's height is minus its log. Working in logs keeps
    the order of components that are too far apart to overlap in floating point.

    Args:
        log_products: ``K x K`` estimates of ``log E r_j r_k``, up to a constant.
    """
    products = log_products.logaddexp(log_products.T).cpu()
    own, size = products.diagonal(), len(products)
    overlap = (products - (own[:, None] + own) / 2).clamp(-1e300, 0).fill_diagonal_(-torch.inf)
    nodes, members, joins = list(range(size)), [1] * size, []
    for node in range(size, 2 * size - 1):
        j, k = divmod(int(overlap.argmax()), size)
        total = members[j] + members[k]
        joins.append([*sorted((nodes[j], nodes[k])), -float(overlap[j, k]), total])
        mean = torch.logaddexp(*(overlap[i] + math.log(members[i] / total) for i in (j, k)))
        overlap[j] = overlap[:, j] = mean
        overlap[k] = overlap[:, k] = overlap[j, j] = -torch.inf
        nodes[j], members[j] = node, total
    return log_products.new_tensor(joins).view(-1, 4)


def cut(linkage: Tensor, num_clusters: int) -> Tensor:
    """Each component's cluster, once all but the last ``num_clusters − 1`` joins are made."""
    size = len(linkage) + 1
    nodes = torch.arange(size, device=linkage.device)
    for node, pair in enumerate(linkage[: size - num_clusters, :2].long(), size):
        nodes[torch.isin(nodes, pair)] = node
    return nodes.unique(return_inverse=True)[1]
