"""The one owner of written files. It records what it writes, and removes or replaces nothing else."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest, replacing

# Stands for the digest of a file that is ours whatever it holds.
_ANY_CONTENT = ''


class InputFiles:
    """The files that a run reads, wherever links lead. No owner removes or overwrites one of them."""

    def __init__(self, paths: Iterable[str | Path] = ()):
        self._paths: set[str] = set()
        self.add(paths)

    def add(self, paths: Iterable[str | Path]) -> None:
        self._paths.update(map(os.path.realpath, paths))

    def __contains__(self, path: Path) -> bool:
        return os.path.realpath(path) in self._paths

    def protect(self, paths: Iterable[Path]) -> None:
        """Raise if one of these files, which are about to be removed or overwritten, is an input."""
        for path in paths:
            if path in self:
                raise InputError(
                    f'This run reads {path}, and would replace it. Copy it elsewhere, or choose another output folder.'
                )


class OwnedFolder:
    """A folder that may hold the user's files beside ours.

    The ledger has a line for each write: a path, and the SHA-256 of what was written. A file that the user has changed
    since is the user's.

    Args:
        unrecorded: Names our files where there is no ledger, as in a folder from the first release.
    """

    def __init__(
        self, path: Path, ledger: Path, inputs: InputFiles, unrecorded: Callable[[Path], Iterable[str]] = lambda _: ()
    ):
        self.path = path
        self.ledger = ledger
        self.inputs = inputs
        self._digests = _read_ledger(ledger)
        self._unrecorded = [] if ledger.exists() else list(unrecorded(path))
        self._digests.update(dict.fromkeys(self._unrecorded, _ANY_CONTENT))

    def owns(self, name: str) -> bool:
        file, digest = self.path / name, self._digests.get(name)
        if digest is None or not file.is_file() or file.is_symlink():
            return False
        return digest == _ANY_CONTENT or digest == file_digest(file)

    def own_files(self) -> list[str]:
        return [name for name in self._digests if self.owns(name)]

    def require_free(self, names: Iterable[str]) -> None:
        """Raise unless each of these paths is vacant, or holds a file of ours that the run does not read."""
        for name in names:
            file = self.path / name
            if os.path.lexists(file):
                self.inputs.protect([file])
                if not self.owns(name):
                    raise self._in_the_way(file)
            for parent in PurePosixPath(name).parents:
                if (self.path / parent).is_file():
                    raise self._in_the_way(self.path / parent)

    def claim(self, name: str) -> Path:
        """Return the path of a file that is ours whatever is written to it, such as a log."""
        self.require_free([name])
        if self._digests.get(name) != _ANY_CONTENT:
            self._record(name, _ANY_CONTENT)
        return self.path / name

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that becomes the file ``name`` once the block has finished."""
        file = self.claim(name)
        with replacing(file) as partial:
            yield partial
        self._record(name, file_digest(file))

    def write_text(self, name: str, text: str) -> Path:
        with self.writing(name) as partial:
            partial.write_bytes(text.encode('utf-8', 'replace'))
        return self.path / name

    @contextmanager
    def lending(self, expected: Iterable[str]) -> Iterator[None]:
        """Let other code write into the top of the folder. The ``expected`` files, and all that appear, are ours."""
        claimed = {self.claim(name).name for name in expected}
        before = self._top_files()
        try:
            yield
        finally:
            for name in sorted(self._top_files()):
                if name in claimed or name not in before:
                    self._record(name, file_digest(self.path / name))

    def clear(self, *, last: str = '') -> None:
        """Remove our files, with the one named ``last`` after the others, and the folders that this leaves empty."""
        names = sorted(self.own_files(), key=lambda name: name == last)
        self.inputs.protect(self.path / name for name in names)
        for name in names:
            (self.path / name).unlink()
        self._forget(names)

    def move_to(self, other: OwnedFolder, *, first: Iterable[str] = ()) -> None:
        """Hand our files, and the ledger, to a cleared folder. Those named in ``first`` go before the others."""
        names = self.own_files()
        names = list(dict.fromkeys([*(name for name in first if name in names), *names]))
        self.inputs.protect(self.path / name for name in names)
        other.require_free(names)
        for name in names:
            (other.path / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.path / name, other.path / name)
        with suppress(FileNotFoundError):
            os.replace(self.ledger, other.ledger)
        other._digests = {name: self._digests[name] for name in names}
        self._forget(names)

    def _forget(self, names: Iterable[str]) -> None:
        self.ledger.unlink(missing_ok=True)
        self._digests, self._unrecorded = {}, []
        folders = {parent for name in names for parent in PurePosixPath(name).parents if parent.name}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # It holds something of the user's.
                (self.path / folder).rmdir()

    def _record(self, name: str, digest: str) -> None:
        entries = [*((earlier, _ANY_CONTENT) for earlier in self._unrecorded), (name, digest)]
        self.ledger.parent.mkdir(parents=True, exist_ok=True)
        with open(self.ledger, 'a', encoding='ascii') as ledger:
            # Each entry begins a line, so one that a kill has cut short spoils no other.
            ledger.write(''.join(f'\n{json.dumps(entry)}' for entry in entries))
        self._digests[name], self._unrecorded = digest, []

    def _top_files(self) -> set[str]:
        return {file.name for file in self.path.glob('*') if file.is_file() and not file.is_symlink()}

    def _in_the_way(self, file: Path) -> InputError:
        return InputError(f'{file} is not from this tool, or has been changed. Move it, or choose another folder.')


def _read_ledger(ledger: Path) -> dict[str, str]:
    digests = {}
    for line in ledger.read_bytes().splitlines() if ledger.is_file() else ():
        with suppress(ValueError, TypeError):
            name, digest = json.loads(line)
            if not Path(name).anchor and '..' not in Path(name).parts:
                digests[name] = digest
    return digests
