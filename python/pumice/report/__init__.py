"""Tests and times a GPU, and writes one file to send to Pumice's developers.

python -m pumice.report
"""
