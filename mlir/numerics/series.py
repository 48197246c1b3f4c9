"""Coefficients for `elementary`, computed from their definitions for a wanted number of bits."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from itertools import count

import numpy as np
from numpy.polynomial import chebyshev

ERFC_PIVOT = 3.75  # Shepherd and Laframboise's (1981) choice for the change of variable below


def taylor(coefficient: Callable[[int], float], radius: float, bits: int) -> list[float]:
    """The coefficients, lowest first, that matter to `bits` bits for arguments up to `radius`."""
    least = abs(coefficient(0)) * 2.0 ** -(bits + 1)
    length = next(k for k in count(1) if abs(coefficient(k)) * radius**k < least)
    return [coefficient(k) for k in range(length)]


@cache
def scaled_erfc(bits: int) -> list[float]:
    """A polynomial in t = (x - p) / (x + p) for `erfc(x) * exp(x * x) * (x + p)`, x >= 0."""

    def function(t: float) -> float:
        x = ERFC_PIVOT * (1 + t) / (1 - t)
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (x + ERFC_PIVOT)
        fraction = x  # Laplace's continued fraction
        for k in range(400, 0, -1):
            fraction = x + k / 2 / fraction
        return (x + ERFC_PIVOT) / fraction / math.sqrt(math.pi)

    terms = chebyshev.chebinterpolate(np.vectorize(function), 22)
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebtrim(terms, 2.0**-bits))]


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
