"""Fit regularised convex models to data split over machines, to a certified optimum, in few bytes.

The public names are listed in `__init__.pyi`. They load on first use, so that `thinwire --help` and plain fits do not
wait for libraries that they do not need.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "torch"]  # `import *` must work without that extra
