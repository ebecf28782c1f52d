import math

import pytest
import torch
from support import assert_same

import qgrad
from qgrad.kernels.random import key_from, random_words

pytestmark = pytest.mark.large
COUNT = 1 << 18
COIN = qgrad.codec("q8.0:sr")


def tosses(key=None):
    return COIN(torch.full((COUNT,), 0.5), key=key).double() * 2 - 1


def assert_uncorrelated(a, b):
    assert abs((a * b).mean()) < 4.5 / math.sqrt(len(a))


@pytest.mark.parametrize("value", [0.5, 0.1, 0.999, 0.001, -0.3, 100.25, -7.75])
def test_stochastic_rounding_is_unbiased(backend, value):
    y = COIN(torch.full((COUNT,), value)).double()
    rest = value - math.floor(value)
    assert set(y.tolist()) == {math.floor(value), math.ceil(value)}
    assert abs(y.mean() - value) < 4.5 * math.sqrt(rest * (1 - rest) / COUNT)


def test_one_element_is_unbiased_over_keys(backend):
    ups = sum(COIN(torch.tensor([0.25, 0.25]), key=key) for key in range(2000))
    assert ((ups - 500).abs() < 4.5 * math.sqrt(2000 * 0.25 * 0.75)).all()


@pytest.mark.parametrize(("value", "share"), [(0.03, 0), (0.04, 1 / 16), (0.3, 5 / 16), (0.97, 1)])
def test_four_random_bits_round_the_odds_to_sixteenths(backend, value, share):
    y = qgrad.codec("q8.0:sr4")(torch.full((COUNT,), value))
    assert abs(y.mean() - share) <= 4.5 * math.sqrt(share * (1 - share) / COUNT)


def test_calls_keys_and_neighbours_are_uncorrelated(backend):
    assert_uncorrelated(tosses(), tosses())
    first = tosses(0)
    for key in (1, 2, 1 << 32, 1 << 63, -1):
        assert_uncorrelated(first, tosses(key))
        assert_uncorrelated(first[1:], tosses(key)[:-1])
    for lag in (1, 2, 3, 16, 1000, 1024, 65536):
        assert_uncorrelated(first[lag:], first[:-lag])


@pytest.mark.parametrize("key", range(4))
def test_pairs_of_words_are_uniform(key):
    top = random_words(key, torch.arange(1 << 20)) >> 27
    counts = (top[::2] * 32 + top[1::2]).bincount(minlength=1024).double()
    chi_square = ((counts - 512) ** 2 / 512).sum()
    assert abs(chi_square - 1023) < 4.5 * math.sqrt(2 * 1023)


def test_the_sequence_does_not_repeat_after_2_to_the_32():
    index = torch.arange(1000)
    assert (random_words(0, index) != random_words(0, index + 2**32)).all()


def test_a_key_leaves_the_global_generator_alone(backend):
    state = torch.get_rng_state()
    assert_same(tosses(5), tosses(torch.tensor(5)))
    qgrad.codec("q4.4")(torch.ones(3))
    assert torch.equal(state, torch.get_rng_state())


def test_manual_seed_repeats_the_noise(backend):
    torch.manual_seed(3)
    first = tosses()
    torch.manual_seed(3)
    assert_same(tosses(), first)


@pytest.mark.parametrize("key", [0, 1, -5, 2**62 + 12345, 2**63 - 1])
@pytest.mark.parametrize("start", [0, 1, 4097, 2**32 - 64, 3 * 2**32 + 7])
def test_a_piece_has_a_key_that_gives_it_the_whole_tensors_bits(key, start):
    index = torch.arange(64)
    assert torch.equal(random_words(key_from(key, start), index), random_words(key, start + index))
