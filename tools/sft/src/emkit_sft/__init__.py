"""Fine-tune a LoRA teacher on assistant turns."""
