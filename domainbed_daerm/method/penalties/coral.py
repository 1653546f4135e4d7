"""The CORAL penalty."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .features import checked_features


def coral_penalty(features: Sequence[Tensor]) -> Tensor:
    """The mean over pairs of domains of mean((m_i - m_j)²) + mean((C_i - C_j)²).

    m is a domain's mean, and C its unbiased covariance.

    Parameters
    ----------
    features : sequence of Tensor of shape (rows, width)
        One tensor for each domain, with two rows or more.

    Returns
    -------
    Tensor
        A scalar, which is 0 for one domain.

    References
    ----------
    Sun and Saenko. Deep CORAL: Correlation Alignment for Deep Domain Adaptation. ECCV Workshops 2016.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import coral_penalty
    >>> x = torch.randn(10, 3)
    >>> round(float(coral_penalty([x, x + 2])), 3)
    4.0
    """
    return coral(features, may_be_copies=True)


def coral(features: Sequence[Tensor], may_be_copies: bool = False) -> Tensor:
    """`coral_penalty`. `may_be_copies` keeps all digits for nearly equal domains, but makes the host wait for a GPU.

    A training step needs no such care. Its domains are drawn independently, so their covariances differ by about
    1 / rows at least.
    """
    features = checked_features(features, "CORAL", min_rows=2)
    domains = len(features)
    width = features[0].shape[1]
    if domains == 1:
        return features[0].sum() * 0
    means = torch.stack([domain.mean(0) for domain in features])
    most_rows = max(len(domain) for domain in features)
    factors = torch.stack([_covariance_factor(domain, mean, most_rows) for domain, mean in zip(features, means)])

    # The sum of ‖v_i - v_j‖² over all pairs is the number of domains times Σ ‖v_i - v̄‖².
    mean_scatter = (means - means.mean(0)).square().sum() / width
    covariance_scatter = _covariance_scatter(factors, may_be_copies) / width**2
    return (mean_scatter + covariance_scatter) * 2 / (domains - 1)


def _covariance_factor(domain: Tensor, mean: Tensor, rows: int) -> Tensor:
    """A of shape (rows, width), such that the covariance is AᵀA. Rows of zeros add nothing to that."""
    factor = (domain - mean) * (len(domain) - 1) ** -0.5
    if len(factor) == rows:
        return factor
    # Not pad_sequence, whose backward pass copies the whole result once for each domain.
    return F.pad(factor, (0, 0, 0, rows - len(factor)))


def _covariance_scatter(factors: Tensor, may_be_copies: bool) -> Tensor:
    """Σ ‖C_i - C̄‖², from factors of shape (domains, rows, width)."""
    domains, rows, width = factors.shape
    if rows < width:
        # This is Σ ‖C_i‖² - ‖Σ C_i‖² / domains, which needs no matrix of width by width.
        sum_of_norms = _GramNorm.apply(factors)
        norm_of_sum = _GramNorm.apply(factors.reshape(1, -1, width))
        scatter = sum_of_norms - norm_of_sum / domains
        # When the domains nearly agree, the subtraction cancels. Allow it to cost two digits.
        if not may_be_copies or scatter > sum_of_norms * 0.01:
            return scatter
    covariances = factors.mT @ factors
    return (covariances - covariances.mean(0)).square().sum()


class _GramNorm(torch.autograd.Function):
    """Σ ‖AᵀA‖² over a batch of matrices A, through whichever of AᵀA and AAᵀ is smaller."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        ctx.is_tall = matrices.shape[1] > matrices.shape[2]
        gram = matrices.mT @ matrices if ctx.is_tall else matrices @ matrices.mT
        ctx.save_for_backward(matrices, gram)
        return gram.square().sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        # The gradient is 4 · AAᵀA.
        matrices, gram = ctx.saved_tensors
        gram = gram * (4 * upstream)
        return matrices @ gram if ctx.is_tall else gram @ matrices
