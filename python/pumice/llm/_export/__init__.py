"""Models of transformers as programs. Only a model's first run imports this, and so PyTorch."""

from pumice.llm._export._decoder import Decoder, trace_decoder

__all__ = ["Decoder", "trace_decoder"]
