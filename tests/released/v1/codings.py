"""The short names whose bits are frozen, and the tensors that they code."""

import math
from typing import NamedTuple

import torch
from released.v1.inputs import noise

KEY = 0x1234_5678_9ABC_DEF

FORMATS = """
    q4.12 uq0.8 q1.0 q16.16 q12.-4 q-3.10 int2 int4 int8 int16 uint1 uint4 uint8 e4m3 e5m2 e3m2 e2m3 e2m1 e5m0 e6m9
    e9m6 fp32 fp16 bf16 mxfp8 mxfp8_e5m2 mxfp6 mxfp6_e3m2 mxfp4 mxint8 nvfp4 bfp8 bfp4 dyn8 dyn4 udyn8 udyn4 nf4 sign
    smaq s2fp8 fixed_point integer minifloat codebook
""".split()  # noqa: SIM905
SCALES = """
    q2.4@tensor q2.4@16 int8@channel int3@7 uint4@channel uint4@64 e4m3@tensor e5m2@channel e2m1@3 bf16@32 mxfp8@16
    nf4@tensor dyn4@channel udyn4@5 sign@channel sign@32
""".split()  # noqa: SIM905
OPTIONS = """
    q3.3:rne q3.3:rna q3.3:rtz q3.3:floor q3.3:ceil q3.3:sr q3.3:sr2 e3m2:rna e3m2:rtz e3m2:floor e3m2:ceil e4m3:sr
    e4m3:sr4 bf16:sr int4@32:sr uint4@64:sr mxfp4:sr nvfp4:sr dyn8:sr udyn8:sr nf4:sr nf4:floor s2fp8:sr
    fp16:sat e4m3:nosat e5m2:nosat q4.4:nosat q2.2:wrap int8@32:pow2 e4m3@tensor:pow2 mxfp4:pow2up mxfp4:sr:pow2up
    e2m3@16:twolevel e4m3:nosub uq2.3:pos e5m2:pos uint5@16:pos
    smaq:rne smaq:clip smaq:escape smaq:nonneg smaq:pos smaq:sample smaq:range smaq:bn
""".split()  # noqa: SIM905
GROUPED = ["int8@channel", "uint4@channel:sr", "int3@7", "mxfp4:sr", "nvfp4", "nf4", "sign@channel"]
ONE_OF_EACH = ["q4.12:sr", "e4m3", "e5m2:nosat", "bf16:sr", "int8", "udyn8:sr", "smaq", "s2fp8", *GROUPED]


class Sample(NamedTuple):
    x: torch.Tensor
    names: list[str]
    axis: int | None = None


def _spread(shape, seed):
    """Magnitudes up to 8 over eight binades, with a tie for a coarse grid at every fifth place."""
    places = torch.arange(math.prod(shape))
    values = noise(places.shape, seed, bits=24) * (8 / 2 ** (places * 5 % 8))
    return torch.where(places % 5 == 0, noise(places.shape, seed, bits=7) * 4, values).view(shape)


def _extremes():
    """Rows of zeros, of subnormals, of tiny and of huge values, and one with an outlier."""
    x = _spread((5, 33), "extremes").double() * torch.tensor([[0], [2**-135], [2**-24], [2.0**60], [1]]).double()
    x[4, 3] = 2.0**20
    return x.float()


def _with(*values):
    x = _spread((2, 40), "special")
    x[0, : len(values)] = torch.tensor(values)
    return x


SAMPLES = {
    "float32": Sample(_spread((2, 135), "float32"), [*FORMATS, *SCALES, *OPTIONS]),
    "bfloat16": Sample(_spread((3, 37), "bfloat16").bfloat16(), ONE_OF_EACH),
    "float16": Sample(_spread((3, 37), "float16").half(), ONE_OF_EACH),
    "float64": Sample(_spread((3, 37), "high").double() + noise((3, 37), "low").double() / 2**30, ONE_OF_EACH),
    "one_axis": Sample(_spread((67,), "one_axis"), GROUPED),
    "first_axis": Sample(_spread((35, 3), "first_axis"), GROUPED, axis=0),
    "middle_axis": Sample(_spread((2, 35, 3), "middle_axis"), GROUPED, axis=1),
    "last_axis": Sample(_spread((3, 35), "last_axis"), GROUPED, axis=-1),
    "extremes": Sample(_extremes(), [*ONE_OF_EACH, "mxfp8", "mxint8", "fp16", "e4m3:nosub", "q2.2:wrap"]),
    "infinities": Sample(_with(math.inf, -math.inf, -0.0), ONE_OF_EACH),
    "nan": Sample(_with(math.nan), ONE_OF_EACH),
}
