"""A party's features Φ, fitted on its training rows without any label.

A model is linear in Φ, and its weights have one prior variance. So a feature's size says how
much it is expected to matter: straight lines are cheap, and bends and interactions cost more.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpzv.data import encoding
from dpzv.data.dataset import Preprocessing
from dpzv.data.encoding import ColumnCode
from dpzv.models.custom import seeded
from dpzv.models.trees import quantile_knots

Product = Callable[[Tensor, Tensor], Tensor]

CHUNK_ROWS = 4096
_CACHED_ROWS = 256  # few enough for their float64 features to stay in the processor's cache
_SAMPLE_ROWS = 32_768
_SAMPLE_CELLS = 1 << 25
_LARGEST_INPUT = 1e4  # inputs are of about unit size, and powers of them must not overflow

_MOST_RAMPS = 1024
_MOST_BINS = 48
_MOST_COMPONENTS = 128
_MOST_FACTORS = 24
_WHITENING = 0.5

# The size of the constant, and the variance of each other part of Φ, summed over its features.
_CONSTANT = 4.0
_COLUMNS_VARIANCE = 3.0
_COMPONENTS_VARIANCE = 6.0
_PRODUCTS_SHARE = 0.25  # of the two above
# Sizes within a table, before its variance is set.
_LINE, _BENDS, _INDICATOR = 0.4, 2.0, 0.7


class Basis(nn.Module):
    """Encoded rows to Φ: a constant, ramps, linear components, and products of pairs of factors.

    A ramp rises from 0 to 1 between two values of one input. A number has one over its whole
    range and one over each bin, and a category has one for each value. A factor is a weighted sum
    of ramps and components. Features in one of the `groups` share their prior variance.
    """

    ramp_inputs: Tensor  # [ramps]
    ramp_starts: Tensor
    ramp_widths: Tensor
    component_inputs: Tensor  # [inputs]
    component_axes: Tensor  # [inputs, components]
    factor_axes: Tensor  # [ramps + components, factors]
    factor_means: Tensor
    pairs: Tensor  # [2, products]
    means: Tensor  # [features]
    scales: Tensor
    groups: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        """`state` is another basis's `state_dict`."""
        super().__init__()
        for name in Basis.__annotations__:
            self.register_buffer(name, state[name].contiguous())

    @property
    def width(self) -> int:
        return len(self.means)

    def forward(self, matrix: Tensor, product: Product = torch.matmul) -> Tensor:
        """[rows, inputs] to [rows, width], in the matrix's precision."""
        main = _main_effects(self.state_dict(), matrix, product)
        factors = product(main, self.factor_axes.to(main)) - self.factor_means.to(main)
        products = factors.index_select(1, self.pairs[0]) * factors.index_select(1, self.pairs[1])
        features = torch.cat([main.new_ones(len(main), 1), main, products], dim=1)
        return features.sub_(self.means.to(main)).mul_(self.scales.to(main))

    def chunks(self, matrix: Tensor) -> Iterator[Tensor]:
        """Φ in float32, `CHUNK_ROWS` rows at a time."""
        return (self(chunk.float()) for chunk in matrix.split(CHUNK_ROWS))

    def project(self, matrix: Tensor, weights: Tensor) -> Tensor:
        """Φ·weights in float64. A row gives the same bits alone and in any batch."""
        return torch.cat(
            [
                _exact_product(self(chunk.double(), _exact_product), weights)
                for chunk in matrix.split(_CACHED_ROWS)
            ]
        )


def sample(matrix: Tensor, most: int = _SAMPLE_ROWS) -> Tensor:
    """A view of at most `most` evenly spaced rows."""
    return matrix[:: max(1, math.ceil(len(matrix) / most))]


def fit_basis(matrix: Tensor, preprocessing: Preprocessing, codes: int = 0) -> Basis:
    """`matrix` is the training rows as `PartyDataset.encode` gives them, and has at least one.

    At the server its last `codes` inputs come from the clients. They are only standardised, and
    are the last features before the products.
    """
    rows = sample(matrix, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(matrix.shape[1], 1)))
    rows = _bounded(rows.float())
    columns = [code for code in preprocessing.columns if code.kind != "dropped"]
    if len(columns) > _MOST_RAMPS:
        columns = []
    own = matrix.shape[1] - codes
    dense = own - sum(map(encoding.width, columns))  # pixels or a backbone's output come first
    ramps = _table_ramps(rows, columns, dense)
    whitening = 0.0 if preprocessing.projection else _WHITENING
    axes = _principal_axes(rows[:, :dense], _MOST_COMPONENTS, whitening)
    spreads = (rows[:, own:] - rows[:, own:].mean(0)).square().mean(0).sqrt()
    standardising = torch.where(spreads > 1e-4, 1 / spreads, 0).diag()
    state = {
        "ramp_inputs": torch.tensor([ramp.input for ramp in ramps], dtype=torch.int64),
        "ramp_starts": torch.tensor([ramp.start for ramp in ramps]),
        "ramp_widths": torch.tensor([ramp.width for ramp in ramps]),
        "component_inputs": torch.cat([torch.arange(dense), torch.arange(own, own + codes)]),
        "component_axes": torch.block_diag(axes, standardising),
    }
    main = _main_effects(state, rows)
    means = main.mean(0)
    sizes = torch.tensor([ramp.size for ramp in ramps])
    main -= means
    scales = torch.cat(
        [
            sizes * _scale_to(main[:, : len(ramps)] * sizes, _COLUMNS_VARIANCE),
            torch.full((axes.shape[1],), _COMPONENTS_VARIANCE**0.5),
            torch.ones(codes),
        ]
    )
    main = main.mul_(scales)[:, : len(scales) - codes]
    factor_axes, pairs = _factors(main, torch.tensor([ramp.column for ramp in ramps]))
    factors = main @ factor_axes
    products = factors[:, pairs[0]] * factors[:, pairs[1]]
    product_means = products.mean(0)
    product_scale = _scale_to(products - product_means, _PRODUCTS_SHARE * _variance(main))
    factor_axes = scales[:, None] * torch.cat([factor_axes, torch.zeros(codes, factors.shape[1])])
    groups = [
        "constant",
        *(f"{ramp.column} {ramp.kind}" for ramp in ramps),
        *(f"components {(index // 4).bit_length()}" for index in range(axes.shape[1])),
        *(f"code {index}" for index in range(codes)),
        *["products"] * pairs.shape[1],
    ]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(groups))}
    state |= {
        "factor_axes": factor_axes,
        "factor_means": means @ factor_axes,
        "pairs": pairs,
        "means": torch.cat([torch.zeros(1), means, product_means]),
        "scales": torch.cat(
            [torch.tensor([_CONSTANT]), scales, torch.full_like(product_means, product_scale)]
        ),
        "groups": torch.tensor([numbers[name] for name in groups]),
    }
    return Basis(state)


def _main_effects(
    state: Mapping[str, Tensor], matrix: Tensor, product: Product = torch.matmul
) -> Tensor:
    """[rows, ramps + components], neither centred nor scaled."""
    matrix = _bounded(matrix)
    ramps = matrix.index_select(1, state["ramp_inputs"])
    ramps.sub_(state["ramp_starts"].to(matrix)).div_(state["ramp_widths"].to(matrix)).clamp_(0, 1)
    dense = matrix.index_select(1, state["component_inputs"])
    return torch.cat([ramps, product(dense, state["component_axes"].to(matrix))], dim=1)


def _bounded(matrix: Tensor) -> Tensor:
    return matrix.nan_to_num(0.0).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT)


def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    """left·right in float64, with each rounded so far that the order of summing cannot matter.

    A matrix library picks that order by the batch's size and the processor.
    """
    if not right.numel():
        return left @ right
    bits = (53 - len(right).bit_length()) // 2

    def rounded(matrix: Tensor, dim: int) -> Tensor:
        peak = matrix.abs().amax(dim, keepdim=True).clamp_(min=1e-100)
        unit = peak / peak.frexp().mantissa / 2**bits  # a power of two
        return matrix.div(unit).round_().mul_(unit)

    return rounded(left, 1) @ rounded(right, 0)


class _Ramp(NamedTuple):
    column: int
    kind: str
    input: int
    start: float
    width: float
    size: float
    variance: float  # at that size


def _table_ramps(rows: Tensor, columns: Sequence[ColumnCode], first: int) -> list[_Ramp]:
    """The ramps of the columns whose inputs begin at `first`. The least varied may be left out."""
    numbers = sum(code.kind != "category" for code in columns)
    bins = min(_MOST_BINS, 3 * _MOST_RAMPS // (4 * max(numbers, 1)) - 1)
    ramps = []
    for column, code in enumerate(columns):
        end = first + encoding.width(code)
        indicators = range(first if code.kind == "category" else end - code.missing, end)
        spans: list[tuple[str, int, tuple[Tensor, Tensor], float]] = [
            ("values", index, rows[:, index].aminmax(), _INDICATOR) for index in indicators
        ]
        if code.kind != "category":
            knots = quantile_knots(rows[:, first], bins)
            # A column of rare outliers is not blown up to the spread of the others.
            spread = max(float(rows[:, first].std(correction=0) / (knots[-1] - knots[0])), 0.1)
            spans.append(("line", first, (knots[0], knots[-1]), _LINE / spread))
            if len(knots) > 2:
                size = _BENDS / math.sqrt(len(knots) - 1)
                spans += [("bends", first, ends, size) for ends in itertools.pairwise(knots)]
        for kind, index, (low, high), size in spans:
            if high > low:
                ramp = ((rows[:, index] - low) / (high - low)).clamp(0, 1)
                variance = float(ramp.var(correction=0)) * size**2
                ramps.append(
                    _Ramp(column, kind, index, float(low), float(high - low), size, variance)
                )
        first = end
    return sorted(sorted(ramps, key=lambda ramp: -ramp.variance)[:_MOST_RAMPS])


def _principal_axes(rows: Tensor, count: int, whitening: float = 0.0) -> Tensor:
    """[inputs, ≤ count]: the leading axes, partly whitened, with variances that sum to 1."""
    centred = rows - rows.mean(0)
    if not centred.any():
        return torch.zeros(rows.shape[1], 0)
    with seeded(0):
        _, sizes, axes = torch.svd_lowrank(centred, min(count + 8, *rows.shape), niter=3)
    count = min(count, int((sizes > 1e-3 * sizes[0]).sum()))
    axes = axes[:, :count] * (sizes[:count] / sizes[0]) ** -whitening
    return axes * _scale_to(centred @ axes, 1.0)


def _factors(main: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The axes [main effects, factors] of the factors, and the pairs [2, products] to multiply.

    A narrow table pairs its columns. Anything else pairs its principal components.
    """
    owners = columns.unique().tolist()
    if len(columns) < main.shape[1] or len(owners) > _MOST_FACTORS:
        axes = _principal_axes(main, _MOST_FACTORS, _WHITENING)
        return axes, torch.triu_indices(axes.shape[1], axes.shape[1])
    each = min(2, _MOST_FACTORS // max(len(owners), 1))
    blocks = [_principal_axes(main[:, columns == owner], each) for owner in owners]
    owner = torch.tensor([index for index, block in enumerate(blocks) for _ in block.T])
    return torch.block_diag(torch.zeros(0, 0), *blocks), (owner[:, None] < owner).nonzero().T


def _variance(centred: Tensor) -> float:
    return float(centred.square().mean(0).sum())


def _scale_to(centred: Tensor, variance: float) -> float:
    """The factor that gives [rows, features] this variance in all, or 0 if they have none."""
    found = _variance(centred)
    return math.sqrt(variance / found) if found > 1e-12 else 0.0
