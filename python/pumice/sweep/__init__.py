"""Runs seeded random blocks of layers on a GPU, and compares them with eager PyTorch.

python -m pumice.sweep
"""
