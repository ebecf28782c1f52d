"""The rounding and packing loops, in three back ends that give the same bits: native, Triton and portable.

`interface` declares the operations, and `dispatch` hands each call to the first back end that supports it. The rest
of qgrad calls `dispatch` only. Kernels expect checked input. They are internal: programs use codecs.
"""
