"""Arrays whose length depends on data. tests/python/sweep.py compares their values with NumPy's."""

import math

import numpy as np
import pytest

import pliant

pytestmark = pytest.mark.usefixtures("interpreted")


def test_one_program_returns_every_length():
    f = pliant.jit(lambda x: (x[x > 0], np.nonzero(x)), strict=True)
    for x in np.float32([3, 0, -1, 2]), np.float32([0, 0]), np.float32([]), np.float32([5]):
        positive, (places,) = f(x)
        np.testing.assert_array_equal(positive, x[x > 0], strict=True)
        np.testing.assert_array_equal(places, x.nonzero()[0], strict=True)


def test_the_padding_reaches_no_gradient():
    x, w = np.float32([2, -1, 0, 4]), np.array(3, "f4")
    of_x, of_w = pliant.grad(lambda x, w: (np.log(x[x > 0]) * w).mean(), (0, 1))(x, w)
    np.testing.assert_allclose(of_x, [0.75, 0, 0, 0.375], rtol=1e-6)
    np.testing.assert_allclose(of_w, math.log(8) / 2, rtol=1e-6)


def test_a_tie_with_the_padding_takes_no_share_of_a_gradient():
    gradient = pliant.grad(lambda x: x[x <= 0].max())(np.float32([0, 5, -1]))
    np.testing.assert_array_equal(gradient, [1, 0, 0])


def test_lengths_that_differ_are_refused():
    f = pliant.jit(lambda x: x[x > 0] + x[x < 0])
    np.testing.assert_array_equal(f(np.float32([1, -3, 0])), [-2])
    with pytest.raises(pliant.ArgumentError, match="lengths of two selections differ"):
        f(np.float32([1, 2, 3, -3, -4]))


@pytest.mark.parametrize(
    "use", [len, np.cumsum, np.var, lambda s: s[0], lambda s: s @ s, lambda s: s + np.ones(3, "f4")]
)
def test_a_use_that_needs_the_length_is_refused(use):
    with pytest.raises(pliant.TracingError, match="depends on data"):
        pliant.jit(lambda x: use(x[x > 0]))(np.ones(3, "f4"))


def test_special_functions_have_their_known_values():
    def f(x):
        return pliant.erfinv(1 - pliant.erfc(x)), pliant.lgamma(x), pliant.digamma(x)

    found = np.ravel(pliant.jit(f)(np.array([0.5])))
    np.testing.assert_allclose(found, [0.5, math.log(math.pi) / 2, -np.euler_gamma - math.log(4)])
