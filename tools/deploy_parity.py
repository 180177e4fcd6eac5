"""A drop-in for mmdeploy's tools/deploy.py that also checks the result: the same as ``mmdeploy-parity deploy``."""

import sys
from pathlib import Path

if __name__ == '__main__':
    # Works from a checkout that has not been installed.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from mmdeploy_parity.cli.main import run_program

    run_program(['deploy', *sys.argv[1:]])
