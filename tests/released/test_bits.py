"""Each released short name means the same codec, gives the same bits under the same key, and reads its old bytes."""

import numpy as np
import pytest
import torch
from released.files import V1
from released.v1.codings import KEY, SAMPLES

import qgrad


def as_released(name):
    """Two-level scales have gained subnormals since, and the option `torchao` leaves them out."""
    if name.startswith("nvfp4") or name.endswith(":twolevel"):
        name = f"{name.removesuffix(':twolevel')}:torchao"
    return qgrad.codec(name)


def stored_codings(sample):
    """The input, and for each name its round trip and its packed form."""
    (like, names, axis), arrays = SAMPLES[sample], np.load(V1.folder / "bits.npz")
    with arrays:
        parts = ("input", "values", "bytes", "lengths", "invalid")
        x, values, data, lengths, invalid = (torch.from_numpy(arrays[f"{sample}.{part}"]) for part in parts)
    rows = zip(names, values.to(like.dtype), data.split(lengths.tolist()), invalid.tolist(), strict=True)
    return x.to(like.dtype), {
        name: (coded, qgrad.Packed(qgrad.codec(name), own.clone(), tuple(x.shape), like.dtype, axis, is_invalid))
        for name, coded, own, is_invalid in rows
    }


def is_exact(name):
    """S2FP8 takes logarithms, whose last bits differ between CPUs."""
    return not name.startswith("s2fp8")


def same_values(name, actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_exact(name):
        tolerance = max(1e-4, torch.finfo(expected.dtype).eps)
        return (~torch.isclose(actual, expected, rtol=tolerance, atol=0, equal_nan=True)).sum() <= 1
    return ((actual == expected) & (actual.signbit() == expected.signbit()) | (actual.isnan() & expected.isnan())).all()


def same_bytes(name, actual, expected):
    if (actual.nbytes, bool(actual.invalid)) != (expected.nbytes, expected.invalid):
        return False
    return (
        expected.invalid or not is_exact(name) or torch.equal(actual.data, expected.data)
    )  # nothing reads invalid ones


@pytest.mark.parametrize("sample", SAMPLES)
def test_round_trips(sample, backend):
    x, codings = stored_codings(sample)
    now = {name: as_released(name)(x, KEY, packed.axis) for name, (_, packed) in codings.items()}
    assert [name for name, (values, _) in codings.items() if not same_values(name, now[name], values)] == []


@pytest.mark.parametrize("sample", SAMPLES)
def test_packed_bytes(sample, backend):
    x, codings = stored_codings(sample)
    now = {name: as_released(name).encode(x, KEY, packed.axis) for name, (_, packed) in codings.items()}
    assert [name for name, (_, packed) in codings.items() if not same_bytes(name, now[name], packed)] == []


@pytest.mark.parametrize("sample", SAMPLES)
def test_old_bytes_decode(sample, backend):
    _, codings = stored_codings(sample)
    expected = {
        name: values.fill_(torch.nan) if packed.invalid else values for name, (values, packed) in codings.items()
    }
    assert [name for name, (_, old) in codings.items() if not same_values(name, old.decode(), expected[name])] == []


def test_short_names_keep_their_meaning():
    for name, released in V1.load_json("short_names.json").items():
        codec = qgrad.codec(name)
        assert (str(codec), codec.bits_per_value) == (released["name"], released["bits"]), name
        assert {field: codec.fields()[field] for field in released["fields"]} == released["fields"], name
        assert qgrad.codec(released["fields"]) == codec, name
