"""Training from clean images: synthetic degradations, losses, and the training loop."""
