"""Coefficients for `elementary`, computed from their definitions for a wanted number of bits."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from itertools import count

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

ERFC_PIVOT = 3.75  # Shepherd and Laframboise's (1981) choice for the change of variable below
SHORT_ERFC_PIVOT, SHORT_ERFC_BITS = 2.625, 20  # the best pivot for a degree of 6


def taylor(coefficient: Callable[[int], float], radius: float, bits: int) -> list[float]:
    """The coefficients, lowest first, that matter to `bits` bits for arguments up to `radius`."""
    least = abs(coefficient(0)) * 2.0 ** -(bits + 1)
    length = next(k for k in count(1) if abs(coefficient(k)) * radius**k < least)
    return [coefficient(k) for k in range(length)]


def _scaled_erfc(x: float, pivot: float) -> float:
    """`erfc(x) * exp(x * x) * (x + pivot)`, for x >= 0."""
    if x < 2:
        return math.erfc(x) * math.exp(x * x) * (x + pivot)
    fraction = x  # Laplace's continued fraction
    for k in range(400, 0, -1):
        fraction = x + k / 2 / fraction
    return (x + pivot) / fraction / math.sqrt(math.pi)


@cache
def scaled_erfc(bits: int) -> list[float]:
    """A polynomial for that in t = (x - pivot) / (x + pivot)."""
    function = np.vectorize(lambda t: _scaled_erfc(ERFC_PIVOT * (1 + t) / (1 - t), ERFC_PIVOT))
    terms = chebyshev.chebinterpolate(function, 22)
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebtrim(terms, 2.0**-bits))]


@cache
def short_scaled_erfc() -> list[float]:
    """A polynomial for it in w = 1 / (x + pivot), as far as f32 holds `erfc(x)`."""
    function = np.vectorize(lambda w: _scaled_erfc(1 / w - SHORT_ERFC_PIVOT, SHORT_ERFC_PIVOT))
    domain = [1 / (x + SHORT_ERFC_PIVOT) for x in (9.5, 0)]
    return [float(c) for c in Chebyshev.interpolate(function, 6, domain).convert(kind=Polynomial)]


@cache
def two_over_pi(piece_bits: int, total_bits: int) -> list[Fraction]:
    """Pieces of `piece_bits` bits each, largest first, that sum to 2 / pi."""
    one = 1 << (total_bits + 2 * piece_bits)

    def arctan_of_inverse(x: int) -> int:
        terms = range(one.bit_length() // int(2 * math.log2(x)) + 1)
        return sum((-1) ** k * (one // ((2 * k + 1) * x ** (2 * k + 1))) for k in terms)

    rest = Fraction(2 * one, 16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))  # Machin
    pieces = []
    for shift in range(piece_bits, total_bits + piece_bits, piece_bits):
        pieces.append(Fraction(math.floor(rest * 2**shift), 2**shift))
        rest -= pieces[-1]
    return pieces
