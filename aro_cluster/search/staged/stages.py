"""The stages of a round: a race, perhaps tuning, and the final trainings. Journals hold these types."""

from typing import Any

import msgspec

from aro_cluster.search.proof_size import ProofSize
from aro_cluster.search.space import Parameter
from aro_cluster.search.staged.choices import Final

Values = dict[str, Any]


class Racing(msgspec.Struct, frozen=True, tag="race"):
    """Cheap trials find out which network, size and length to spend the rest on."""


class Setup(msgspec.Struct, frozen=True):
    """What the rabbits search, in trials of one network, size and length."""

    parameters: list[Parameter]
    defaults: Values
    """Every value of an untuned trial."""
    openings: list[Values]
    stop_epochs: tuple[int, ...]


class Tuning(msgspec.Struct, frozen=True, tag="tune"):
    """The rabbits search for as long as that leaves room for the final trainings."""

    final: Final
    setup: Setup | None
    """None goes on with the last one."""


class Finishing(msgspec.Struct, frozen=True, tag="finish"):
    """The finalists are trained on fresh seeds. These trainings are both the result and its proof."""

    finalists: list[Values]
    size: ProofSize


class Over(msgspec.Struct, frozen=True, tag="over"):
    """What is left could not pay for a better result."""


Stage = Racing | Tuning | Finishing | Over
