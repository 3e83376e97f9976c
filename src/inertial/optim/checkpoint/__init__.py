"""Writes and reads an optimizer's state dicts: ours in any number format, and torch's.

`saving` and `loading` do so, given the optimizer's `Contents`. `groups` reads the options, and
`wholeness` refuses partial state. `packing` and `template` make the state safe to send through
torch's distributed tools.
"""

from inertial.optim.checkpoint.contents import Contents, Notes
from inertial.optim.checkpoint.groups import translated
from inertial.optim.checkpoint.loading import Loaded, read, read_share
from inertial.optim.checkpoint.saving import complete

__all__ = ["Contents", "Loaded", "Notes", "complete", "read", "read_share", "translated"]
