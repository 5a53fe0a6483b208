"""Readers for datasets in their published directory layouts."""
