"""Evaluation of a restorer's effect on a task model."""
