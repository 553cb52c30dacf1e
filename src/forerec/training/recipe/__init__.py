"""How a model is trained by default: epochs, rates and penalties."""
