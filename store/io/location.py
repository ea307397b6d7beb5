"""How a user names a folder, a file or a place in a bucket."""

import os
from typing import TypeAlias

Location: TypeAlias = str | os.PathLike[str]
