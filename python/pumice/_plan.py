import json
from typing import Any

from pumice import _core


class Plan:
    """Where each op of a model runs, and why. Printing it gives the summary."""

    def __init__(self, document: str) -> None:
        self._document = document

    def to_dict(self) -> dict[str, Any]:
        """The document that `pumice plan --json` prints."""
        document: dict[str, Any] = json.loads(self._document)
        return document

    def text(self, *, show_fallbacks: bool = False, show_ops: bool = False) -> str:
        """The summary, which can go on to what is off the GPU and to every op."""
        return _core.plan_text(self._document, show_fallbacks, show_ops)

    def html(self) -> str:
        """One self-contained page."""
        return _core.plan_html(self._document)

    def __repr__(self) -> str:
        return self.text().rstrip()
