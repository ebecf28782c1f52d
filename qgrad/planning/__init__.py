"""Finds the formats that a model's tensors need: binary points, word lengths, or a format for each layer's weights."""

from qgrad.planning.budget import BudgetPlan, plan_budget
from qgrad.planning.own_loop import plan_bits, plan_within
from qgrad.planning.plan import Plan

__all__ = ["BudgetPlan", "Plan", "plan_bits", "plan_budget", "plan_within"]
