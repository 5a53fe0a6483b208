"""The default method: a gate that selects a plan, and experts that restore."""
