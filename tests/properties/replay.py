"""An application that returns, for each image, the result that RESULTS lists under its name."""

import json
import os
from pathlib import Path

RESULTS = json.loads(Path(os.environ['RESULTS']).read_text(encoding='utf-8'))


def replay(path):
    return RESULTS[Path(path).name]
