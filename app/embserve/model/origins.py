"""Records how a version's tables and constants follow from the weights of the saved module."""

from dataclasses import dataclass, field

from embserve.model.graph import Graph
from embserve.model.preprocessing import Strict

# In the recipe's outputs and in updates, these follow a table's, a constant's or a file's name.
ROWS, CONSTANT, KEYS = ".rows", ".constant", ".keys"


@dataclass(frozen=True)
class Sources(Strict):
    """What a module must be like to stand in for the saved one. Names are paths in the module."""

    # The shape of every parameter, and of the other tensors that are read.
    shapes: dict[str, tuple[int, ...]]
    # The `norm_type` and the `max_norm` of each table whose lookups rescale its rows.
    renorms: dict[str, tuple[float, float]] = field(default_factory=dict)
    maps: dict[str, str] = field(default_factory=dict)  # Each vocabulary file's managed collisions.
    # The checksum of each tensor from which the model made a cache or a plain number, and which
    # therefore must not change. It is None for a parameter that trains.
    copied: dict[str, int | None] = field(default_factory=dict)
    # Other paths to the tensors that are read. The graph doesn't show which path the model takes.
    aliases: dict[str, str] = field(default_factory=dict)
    empty_buffers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Origins:
    sources: Sources
    # Its dense stage reads the module's tensors as constants, and has an output for each table and
    # constant that depends on them. Its own constants are the tensors that the model's code made.
    recipe: Graph
