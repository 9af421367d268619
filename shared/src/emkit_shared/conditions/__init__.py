"""Interventions on a frozen model: LoRA adapters, prefixes and steering, and the conditions that combine them."""
