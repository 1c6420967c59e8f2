"""Core ML's compute plan for a .pte, .mlpackage or .mlmodelc: `python -m pumice.coreml`."""
