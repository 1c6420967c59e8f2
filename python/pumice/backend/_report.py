from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pumice.backend._description import modules_of, target_of


@dataclass
class GraphReport:
    in_pumice: int = 0
    parts: int = 0
    left: list[dict[str, str]] = field(default_factory=list)

    def leave(self, node: Any, reason: str) -> None:
        path = modules_of(node)[-1][0] if modules_of(node) else ""
        self.left.append(
            {"name": node.name, "op": target_of(node), "module_path": path, "reason": reason}
        )

    def describe_left(self) -> str:
        kinds = Counter((op["op"], op["reason"].partition("; it got")[0]) for op in self.left)
        return "\n".join(
            f"  {op}{f' ({count} times)' if count > 1 else ''}: {reason}"
            for (op, reason), count in kinds.items()
        )


class Report:
    """Which ops of the compiled graphs stay in PyTorch, and why. Printing it gives the list."""

    def __init__(self, graphs: list[GraphReport]) -> None:
        self._graphs = list(graphs)

    def to_dict(self) -> dict[str, Any]:
        """The same as data. docs/python.md has its schema."""
        graphs = [
            {"pumice_ops": graph.in_pumice, "parts": graph.parts, "pytorch_ops": list(graph.left)}
            for graph in self._graphs
        ]
        return {"format_version": 1, "graphs": graphs}

    def __repr__(self) -> str:
        lines = []
        for number, graph in enumerate(self._graphs):
            lines.append(
                f"graph {number}: {graph.in_pumice} ops in Pumice, {len(graph.left)} in PyTorch"
            )
            lines += [graph.describe_left()] if graph.left else []
        return "\n".join(lines) or (
            "nothing has been compiled. torch.compile covers only calls of what it returns; "
            "for generate, encode or a pipeline, use pumice.accelerate"
        )
