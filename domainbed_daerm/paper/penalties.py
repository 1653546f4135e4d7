"""The CORAL and MMD penalties, computed for all pairs of domains at once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..core.devices import at_least_float32
from ..core.errors import DaermError

# The check of what both penalties take.


def checked_features(features: Sequence[Tensor], penalty: str, min_rows: int) -> list[Tensor]:
    """One (rows, width) tensor for each domain, in float32 or better."""
    shapes = [tuple(domain.shape) for domain in features]
    are_matrices = bool(shapes) and all(len(shape) == 2 for shape in shapes)
    if not are_matrices or len({width for _, width in shapes}) > 1:
        raise DaermError(f"{penalty} needs one (rows, width) tensor per domain, all equally wide; got {shapes}.")
    if any(rows < min_rows for rows, _ in shapes):
        raise DaermError(f"{penalty} needs {min_rows} or more rows per domain; got {shapes}. Raise batch_size.")
    return [at_least_float32(domain) for domain in features]


# The CORAL penalty.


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


# The MMD penalty.

KERNEL_RATES = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
_BLOCK_ROWS = 256
# exp(-40) is below float64's resolution next to the diagonal's 1, and stays clear of slow denormals.
_MIN_EXPONENT = -40.0


def mmd_penalty(features: Sequence[Tensor]) -> Tensor:
    """The mean over pairs of domains of the biased squared MMD, mean(K_ii) + mean(K_jj) - 2 mean(K_ij).

    The kernel of two rows at the distance d is Σ exp(-g · d²), for g in 0.001, 0.01, ..., 1000.

    Parameters
    ----------
    features : sequence of Tensor of shape (rows, width)
        One tensor for each domain.

    Returns
    -------
    Tensor
        A scalar, which is 0 for one domain.

    References
    ----------
    Li, Pan, Wang and Kot. Domain Generalization with Adversarial Feature Learning. CVPR 2018.

    Examples
    --------
    Two single points that lie far apart give 7 + 7 - 0.

    >>> import torch
    >>> from domainbed_daerm import mmd_penalty
    >>> round(float(mmd_penalty([torch.zeros(1, 3), torch.full((1, 3), 500.0)])), 3)
    14.0
    """
    features = checked_features(features, "MMD", min_rows=1)
    if len(features) == 1:
        return features[0].sum() * 0
    rows = torch.cat(features)
    # Distances ignore a common offset, and lose less to rounding without it.
    centred = rows - rows.detach().mean(0)
    return _PairwiseMmd.apply(centred, [len(domain) for domain in features])


class _PairwiseMmd(torch.autograd.Function):
    """The sum over pairs of domains, as one weighted sum over pairs of rows: Σ c_ab · k(x_a, x_b).

    With D domains, and n_a rows in the domain of row a, the weight is c_ab = (D · [same domain] - 1) / (n_a · n_b).
    The sum and its gradient are taken in strips of the upper triangle, so that memory stays small.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int]) -> Tensor:
        domains = len(sizes)
        # These are filled in on the device, since an upload would wait for it.
        domain_of_row = torch.cat([x.new_full((size,), number) for number, size in enumerate(sizes)])
        share_of_row = torch.cat([x.new_full((size,), size) for size in sizes]).reciprocal()
        square_norms = x.square().sum(1)

        total = x.new_zeros(())
        # With s_ab = -c_ab · dk/d(d²), the gradient at row a is 2 · (Σ_b s_ab · x_b - x_a · Σ_b s_ab).
        weighted_rows = torch.zeros_like(x)
        slope_sums = torch.zeros_like(square_norms)
        for start in range(0, len(x), _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, len(x))
            strip = slice(start, stop)
            rest = slice(start, None)
            kernel, slope = _kernel_and_slope(x[strip], x[rest], square_norms[strip, None] + square_norms[rest])

            is_same_domain = domain_of_row[strip, None] == domain_of_row[rest]
            weight = is_same_domain.to(x.dtype).mul_(domains).sub_(1)
            weight.mul_(share_of_row[strip, None]).mul_(share_of_row[rest])
            weight[:, stop - start :] *= 2  # right of the square block, an entry also stands for its mirror image
            total += kernel.mul_(weight).sum()

            if ctx.needs_input_grad[0]:
                slope.mul_(weight)
                weighted_rows[strip].addmm_(slope, x[rest])
                weighted_rows[rest].addmm_(slope.T, x[strip])
                slope_sums[strip] += slope.sum(1)
                slope_sums[rest] += slope.sum(0)

        pairs = domains * (domains - 1) / 2
        gradient = weighted_rows.addcmul_(slope_sums[:, None], x, value=-1).mul_(2 / pairs)
        ctx.save_for_backward(gradient)
        return total / pairs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * upstream, None


def _kernel_and_slope(a: Tensor, b: Tensor, norm_sums: Tensor) -> tuple[Tensor, Tensor]:
    """k and -dk/d(d²) for every pair of a row of `a` and one of `b`. `norm_sums`, ‖a‖² + ‖b‖², is overwritten."""
    square_distances = torch.addmm(norm_sums, a, b.T, alpha=-2)
    # A row's distance to itself, or to a copy, comes out as rounding noise, which g = 1000 would magnify.
    rounding_error = norm_sums.mul_(8 * torch.finfo(a.dtype).eps)
    is_same_point = square_distances <= rounding_error
    is_same_point.fill_diagonal_(True)
    square_distances.masked_fill_(is_same_point, 0)

    kernel = torch.zeros_like(square_distances)
    slope = torch.zeros_like(square_distances)
    term = norm_sums  # its memory is free again
    for rate in KERNEL_RATES:
        torch.mul(square_distances, -rate, out=term).clamp_(min=_MIN_EXPONENT).exp_()
        kernel += term
        slope.add_(term, alpha=rate)
    return kernel, slope.masked_fill_(is_same_point, 0)
