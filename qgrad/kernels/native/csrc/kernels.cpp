// The entry points. This file is compiled once per instruction set, named by QGRAD_ISA.
#include "fingerprint.h"
#include "hadamard.h"
#include "matmul.h"
#include "pipeline.h"
#include "smaq.h"
#include "statistics.h"
#include "step.h"

const qgrad::Kernels qgrad::QGRAD_ISA::kernels = {
    round_values, find_clipped, encode, decode, pack_codes, unpack_codes, moments, smaq_round, smaq_codes, smaq_values,
    matmul, hadamard, tally, fused_step, fingerprint,
};
