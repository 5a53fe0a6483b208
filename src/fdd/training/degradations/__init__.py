"""Randomized physical degradations for training the default method.

Each degradation maps (B, 3, H, W) in [0, 1], a (B, 1, 1, 1) strength in [0, 1] and an `Rng` to the degraded batch, with
tensor operations on the batch's device. Strength 0 is the mildest degradation worth restoring, not the identity.
"""
