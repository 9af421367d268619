"""Forward and backward passes of a model: sequence packing, attention, memory budgets and losses."""
