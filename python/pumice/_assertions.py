from typing import Any


def keeping_assertions() -> dict[Any, Any]:
    """Decompositions that give an assertion a message. Tracing drops one without as dead code."""
    import torch

    check = torch.ops.aten._assert_async
    return {check.default: lambda condition: check.msg(condition, "assertion failed")}
