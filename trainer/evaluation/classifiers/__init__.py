"""Classifiers on the image tower: how they are trained, calibrated and stored."""
