"""Optimizers that a release pickled or saved go on with their buffers, accumulators and random stream."""

import pytest
from released.agreement import agrees
from released.files import V1, V2
from released.v1 import optimizers as first
from released.v1.optimizers import predict, take_steps
from released.v2 import optimizers as second
from support import assert_same

OPTIMIZERS = first.OPTIMIZERS | second.OPTIMIZERS


def load(name, ending):
    return (V1 if name in first.OPTIMIZERS else V2).load(f"optimizers/{name}{ending}")


def from_pickle(name):
    return load(name, ".pickle")


def from_state_dicts(name):
    (model, optimizer), saved = OPTIMIZERS[name](seed=2), load(name, ".pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


@pytest.mark.parametrize("restore", [from_pickle, from_state_dicts])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_goes_on_as_it_did(name, restore):
    (model, optimizer), expected = restore(name), load(name, "_expected.pt")
    assert agrees(predict(model), expected["predictions"])
    assert agrees(take_steps(model, optimizer, "after"), expected["weights"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pickle_and_a_state_dict_go_on_alike(name):
    unpickled, built = from_pickle(name), from_state_dicts(name)
    assert unpickled[1].held_bytes() == built[1].held_bytes()
    assert unpickled[1].sites() == built[1].sites()
    assert_same(take_steps(*unpickled, "after"), take_steps(*built, "after"))
