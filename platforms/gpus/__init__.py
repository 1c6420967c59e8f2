"""Checks under the drivers and shader compilers of other GPUs."""
