"""The CORAL and MMD penalties between domains, as DomainBed defines them, without a loop over pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..core.devices import at_least_float32
from ..core.errors import DaermError

KERNEL_RATES = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
_BLOCK_ROWS = 256
# exp(-40) is below float64's resolution next to the diagonal's 1, and stays clear of slow denormals.
_MIN_EXPONENT = -40.0


def coral_penalty(features: Sequence[Tensor]) -> Tensor:
    """Mean over pairs of domains of mean((m_i - m_j)²) + mean((C_i - C_j)²).

    m is a domain's mean and C its unbiased covariance (Sun and Saenko, 2016). `features` holds one
    (rows, width) tensor per domain, of two rows or more. One domain gives 0.
    """
    return coral(features, nearly_equal=True)


def coral(features: Sequence[Tensor], nearly_equal: bool = False) -> Tensor:
    """`nearly_equal` keeps all digits for domains that are almost copies, at the price of a wait for the device.

    A step's domains are drawn independently, so their covariances differ by about 1/rows at least.
    """
    features = _checked(features, "CORAL", min_rows=2)
    count, width = len(features), features[0].shape[1]
    if count == 1:
        return features[0].sum() * 0
    means = torch.stack([f.mean(0) for f in features])
    # (domains, rows, width), scaled so that C_i = A_iᵀA_i. Rows of padding add nothing to it.
    # Not pad_sequence, whose backward pass copies the whole result once per domain.
    longest = max(map(len, features))
    scaled = torch.stack([_padded((f - m) * (len(f) - 1) ** -0.5, longest) for f, m in zip(features, means)])
    # Over pairs, Σ‖v_i - v_j‖² = count · Σ‖v_i - v̄‖².
    scatter = (means - means.mean(0)).square().sum() / width + _covariance_scatter(scaled, nearly_equal) / width**2
    return scatter * 2 / (count - 1)


def mmd_penalty(features: Sequence[Tensor]) -> Tensor:
    """Mean over pairs of domains of the biased squared MMD, mean(K_ii) + mean(K_jj) - 2 mean(K_ij).

    The kernel is Σ exp(-g·d²) for g in 0.001, 0.01, ..., 1000. `features` holds one (rows, width)
    tensor per domain. One domain gives 0.
    """
    features = _checked(features, "MMD", min_rows=1)
    if len(features) == 1:
        return features[0].sum() * 0
    rows = torch.cat(features)
    # Distances ignore a common offset, and lose less to rounding without it.
    return _PairwiseMmd.apply(rows - rows.detach().mean(0), [len(f) for f in features])


def _checked(features: Sequence[Tensor], name: str, min_rows: int) -> list[Tensor]:
    shapes = [tuple(f.shape) for f in features]
    if not shapes or any(len(s) != 2 or s[1] != shapes[0][1] for s in shapes):
        raise DaermError(f"{name} needs one (rows, width) tensor per domain, all equally wide; got {shapes}.")
    if any(s[0] < min_rows for s in shapes):
        raise DaermError(f"{name} needs {min_rows} or more rows per domain; got {shapes}. Raise batch_size.")
    return [at_least_float32(f) for f in features]


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))


def _covariance_scatter(scaled: Tensor, nearly_equal: bool) -> Tensor:
    """Σ‖C_i - C̄‖²."""
    count, rows, width = scaled.shape
    if rows < width:
        own = _GramNorm.apply(scaled)
        scatter = own - _GramNorm.apply(scaled.reshape(1, -1, width)) / count
        # When domains nearly agree the subtraction cancels. Allow it to cost two digits.
        if not nearly_equal or scatter > own * 0.01:
            return scatter
    covariances = scaled.mT @ scaled
    return (covariances - covariances.mean(0)).square().sum()


class _GramNorm(torch.autograd.Function):
    """Σ‖AᵀA‖² over a batch of matrices, through whichever of AᵀA and AAᵀ is smaller."""

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        ctx.tall = a.shape[1] > a.shape[2]
        gram = a.mT @ a if ctx.tall else a @ a.mT
        ctx.save_for_backward(a, gram)
        return gram.square().sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        a, gram = ctx.saved_tensors
        gram = gram * (4 * upstream)
        return a @ gram if ctx.tall else gram @ a


class _PairwiseMmd(torch.autograd.Function):
    """Σ c_ab k(x_a, x_b) and its gradient, in strips of the upper triangle so that memory stays small."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int]) -> Tensor:
        count = len(sizes)
        # Filled in on the device, since an upload would wait for it.
        domain = torch.cat([x.new_full((size,), number) for number, size in enumerate(sizes)])
        share = torch.cat([x.new_full((size,), size) for size in sizes]).reciprocal()
        norms = x.square().sum(1)
        total, gradient, pull = x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(norms)
        for start in range(0, len(x), _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, len(x))
            strip, rest = slice(start, stop), slice(start, None)
            kernel, slope = _kernel_and_slope(x[strip], x[rest], norms[strip, None] + norms[rest])
            # c_ab = (count·[same domain] - 1) / (n_a n_b). Right of the square block, an entry is also its mirror.
            weight = (domain[strip, None] == domain[rest]).to(x.dtype).mul_(count).sub_(1)
            weight.mul_(share[strip, None]).mul_(share[rest])
            weight[:, stop - start :] *= 2
            total += kernel.mul_(weight).sum()
            if ctx.needs_input_grad[0]:
                slope.mul_(weight)
                gradient[strip].addmm_(slope, x[rest])
                gradient[rest].addmm_(slope.T, x[strip])
                pull[strip] += slope.sum(1)
                pull[rest] += slope.sum(0)
        pairs = count * (count - 1) / 2
        ctx.save_for_backward(gradient.addcmul_(pull[:, None], x, value=-1).mul_(2 / pairs))
        return total / pairs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream, None


def _kernel_and_slope(a: Tensor, b: Tensor, norm_sums: Tensor) -> tuple[Tensor, Tensor]:
    """k and -dk/d(d²) for every pair of rows."""
    distances = torch.addmm(norm_sums, a, b.T, alpha=-2)
    # A row's distance to itself, or to a copy, comes out as rounding noise, which g = 1000 would magnify.
    same = distances <= norm_sums.mul_(8 * torch.finfo(a.dtype).eps)
    same.fill_diagonal_(True)
    distances.masked_fill_(same, 0)
    kernel, slope, term = torch.zeros_like(distances), torch.zeros_like(distances), norm_sums
    for rate in KERNEL_RATES:
        torch.mul(distances, -rate, out=term).clamp_(min=_MIN_EXPONENT).exp_()
        kernel += term
        slope.add_(term, alpha=rate)
    return kernel, slope.masked_fill_(same, 0)
