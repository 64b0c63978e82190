"""Calibration and the protected module."""
