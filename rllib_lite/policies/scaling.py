"""How a policy scales its observations and its actions. Every checkpoint records it."""

from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space

from rllib_lite.base.spaces import is_image
from rllib_lite.policies.moments import VARIANCE_FLOOR


class Scaling(NamedTuple):
    """Weights mean something only under their scaling, so a run that starts from them keeps it."""

    boxes: Literal["floats", "all but images"]
    """The Boxes that `model.normalize_observations` standardises."""
    variance_floor: float = VARIANCE_FLOOR
    """Added to the variance by which they are standardised."""
    bytes: Literal["from bounds", "from 0 to 255"] = "from bounds"
    """The range of a Box of bytes that becomes 0 to 1."""
    actions: Literal["to bounds", "unscaled"] = "to bounds"
    """Whether the network's outputs of -1 to 1 are stretched to the bounds of a Box."""

    def standardises(self, space: Space[Any]) -> bool:
        """Whether `model.normalize_observations` applies to this part of an observation."""
        if not isinstance(space, Box):
            return False
        kind = np.dtype(space.dtype).kind
        if self.boxes == "floats":
            return kind == "f"
        return kind in "fiu" and not is_image(space)
