import subprocess
import sys

import thinwire


def test_every_public_name_loads():
    assert {"fit", "Lasso", "serve", "methods"} <= set(thinwire.__all__)
    assert all(getattr(thinwire, name) for name in thinwire.__all__)
    assert "torch" in dir(thinwire) and "torch" not in thinwire.__all__


def test_importing_the_package_loads_no_heavy_library():
    subprocess.run([sys.executable, "-c", "import sys, thinwire; assert 'numpy' not in sys.modules"], check=True)
