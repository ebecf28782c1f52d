"""GPTQ: rounding a trained model's weights so that each error is made up for by those that are rounded later."""
