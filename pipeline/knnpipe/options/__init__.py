"""The one typed record that flags, config files and Python arguments all fill.

`--help` is built from it, so this package imports nothing heavy.
"""

from knnpipe.options.config import with_config
from knnpipe.options.kinds import by_name
from knnpipe.options.record import FIELDS, TUNED_KS, Input, Options, PathLike, flag_of

__all__ = [
    "FIELDS",
    "TUNED_KS",
    "Input",
    "Options",
    "PathLike",
    "by_name",
    "flag_of",
    "with_config",
]
