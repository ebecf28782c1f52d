"""`qgrad plan DIR --budget`."""


def plan_trained(*a): ...
