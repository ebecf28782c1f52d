"""Optimizers that the release pickled or saved go on with their buffers, accumulators and random stream."""

import pytest
from released.agreement import agrees
from released.v1.files import load
from released.v1.optimizers import OPTIMIZERS, predict, take_steps
from support import assert_same


def from_pickle(name):
    return load(f"optimizers/{name}.pickle")


def from_state_dicts(name):
    (model, optimizer), saved = OPTIMIZERS[name](seed=2), load(f"optimizers/{name}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


@pytest.mark.parametrize("restore", [from_pickle, from_state_dicts])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_goes_on_as_it_did(name, restore):
    (model, optimizer), expected = restore(name), load(f"optimizers/{name}_expected.pt")
    assert agrees(predict(model), expected["predictions"])
    assert agrees(take_steps(model, optimizer, "after"), expected["weights"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pickle_and_a_state_dict_go_on_alike(name):
    unpickled, built = from_pickle(name), from_state_dicts(name)
    assert unpickled[1].held_bytes() == built[1].held_bytes()
    assert unpickled[1].sites() == built[1].sites()
    assert_same(take_steps(*unpickled, "after"), take_steps(*built, "after"))
