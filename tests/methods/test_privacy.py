import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from fedunlearn.errors import Refused
from fedunlearn.methods.privacy import noise_multiplier, total_epsilon


def true_delta(epsilon, multipliers):
    """`E[(1 - exp(ε - loss))₊]` over the normal privacy loss, by quadrature and not by the closed form."""
    variance = sum(sigma**-2 for sigma in multipliers)
    spread = math.sqrt(variance)
    first = (epsilon - variance / 2) / spread
    integrand = lambda z: -math.expm1(-spread * z) * math.exp(-((first + z) ** 2) / 2)  # noqa: E731
    return quad(integrand, 0, 40, epsabs=0, epsrel=1e-12)[0] * norm.pdf(0)


@pytest.mark.parametrize("epsilon", [0.05, 0.1, 1, 8, 50])
@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-10])
def test_the_noise_is_enough_and_barely_more(epsilon, delta):
    sigma = noise_multiplier(epsilon, delta)
    assert true_delta(epsilon, [sigma]) <= delta < true_delta(epsilon, [sigma * 0.9999])
    assert epsilon * 0.9999 < total_epsilon([sigma], delta) <= epsilon


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.15, 100), min_size=1, max_size=12), st.sampled_from([1e-3, 1e-5, 1e-9]))
def test_a_total_is_never_below_the_exact_figure(multipliers, delta):
    epsilon = total_epsilon(multipliers, delta)
    assert true_delta(epsilon, multipliers) <= delta < true_delta(epsilon * 0.9999, multipliers)


def test_no_release_spends_nothing_and_a_huge_spend_stays_an_upper_bound():
    assert total_epsilon([], 1e-5) == 0
    assert 0 < true_delta(total_epsilon([0.01], 1e-5), [0.01]) <= 1e-5


@pytest.mark.parametrize(
    ("epsilon", "delta", "named"),
    [(0, 1e-5, "epsilon"), (-1, 1e-5, "epsilon"), (math.nan, 1e-5, "epsilon"), (math.inf, 1e-5, "epsilon")]
    + [(1, delta, "delta") for delta in (0, 1, -0.1, math.nan)],
)
def test_a_bad_budget_is_refused(epsilon, delta, named):
    with pytest.raises(Refused, match=named):
        noise_multiplier(epsilon, delta)


def test_a_release_without_noise_is_refused():
    with pytest.raises(Refused, match="above 0"):
        total_epsilon([1.0, 0.0], 1e-5)


def test_opacus_is_imported_only_when_needed_and_leaves_the_callers_logging_alone():
    code = "import logging, sys, fedunlearn.methods.privacy as p; p.check_budget(1, 1e-5); "
    code += "assert 'opacus' not in sys.modules; "
    code += "p.noise_multiplier(1, 1e-5); assert not logging.getLogger().handlers"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
