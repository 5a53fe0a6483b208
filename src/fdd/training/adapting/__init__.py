"""Adapting the default method to one camera: plan search, fitting copies of experts, and camera recognition."""
