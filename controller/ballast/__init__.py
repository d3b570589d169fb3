"""Ballast assigns Argo CD's clusters to application-controller shards."""

import sys

from ballast.old_names import OldNames

__version__ = "0.1.0"

sys.meta_path.insert(0, OldNames())
