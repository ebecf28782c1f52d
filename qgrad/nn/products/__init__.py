"""The three matmuls of a product: recipes and their carriers, and exact, narrow or named sums.

Begin at `recipes`, which names the operands' codecs, and at `matmuls`, which takes the place of a layer's product.

- One call under a recipe: `planning`, `lowering`, `passes`, `operands`, `rounding`, `weight_cache`.
- What must not reach a scale: `padded`, `scoring`.
- Sums: `exact` and `grids`, `accumulation`, `card_sums`, `float32`, and the public `matmul`.
- Stacked experts: `stacks`, `grouped`, `expert_rounding`.
"""
