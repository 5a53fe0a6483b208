"""Camera health: sampling sources, detecting and tracking their conditions, and reporting them."""
