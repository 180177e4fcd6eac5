"""Run a passing conversion again and again on a small disk with ever more room, and print what each run left.

Usage: python -m tests.cli.fill_disk DISK RESULTS, where DISK is a file system of a few megabytes that may be filled.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from tests.zoo import FEW_IMAGES, Case

KILOBYTES = (0, 4, 16, 32, 64, 96, 512, 4096)


def main(disk, results):
    def convert():
        return Case.of('ssd').deploy(disk / 'out', images=FEW_IMAGES[:2])

    def texts():
        return {file.name: file.read_text(encoding='utf-8') for file in folder.glob('[rj]*.*')}

    earlier = convert()
    assert earlier.exit_code == 0
    folder, saved, rows = earlier.report_dir, results.with_name('earlier'), []
    shutil.copytree(folder, saved)
    size = (disk / 'out/end2end.onnx').stat().st_size
    for room in KILOBYTES:
        shutil.rmtree(folder)
        (disk / 'filler').unlink(missing_ok=True)
        shutil.copytree(saved, folder)
        before = texts()
        with contextlib.suppress(OSError):
            (disk / 'filler').write_bytes(bytes(max(0, shutil.disk_usage(disk).free - room * 1024)))
        print(f'ROOM {room}', file=sys.stderr, flush=True)
        exit_code = convert().exit_code
        model_is_whole = (disk / 'out/end2end.onnx').stat().st_size == size
        rows.append(dict(exit_code=exit_code, before=before, after=texts(), model_is_whole=model_is_whole))
    results.write_text(json.dumps(rows))


if __name__ == '__main__':
    main(*map(Path, sys.argv[1:]))
