"""What a worker tells the sweep of one run."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    seed: int
    description: str = ""
    form: str = "before any run"
    kind: str = ""
    """The form without its target."""
    is_dynamic: bool = False
    failure: str = ""
    """Empty if the run passed."""
    is_wrong: bool = False
    """Whether the failure is a wrong result."""
    error: float = 0
    element_error: float = 0
    used_cpu: bool = False
    used_plainer_kernels: bool = False
    variants: list[str] = field(default_factory=list)
