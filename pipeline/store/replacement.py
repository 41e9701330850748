"""A run that replaces another. It is made in a folder of its own, and moves in only once it is whole."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.store.durable import sync_folder
from prefixflow.pipeline.store.fingerprint import Fingerprint
from prefixflow.pipeline.store.folder import NEXT, RunFolder


class Replacement:
    """It exists while its manifest does."""

    def __init__(self, home: RunFolder, sync: Callable[[], None]) -> None:
        """An object store gets the changes between two calls of `sync` in an order of its own."""
        self._home, self._sync = home, sync
        self.folder = RunFolder(home.path / NEXT)

    @property
    def is_whole(self) -> bool:
        return bool(self.folder.read_manifest() and self.folder.read_summary())

    @property
    def is_another_run(self) -> bool:
        """False if it is the same run, with its failed rows tried again."""
        old, new = (folder.read_manifest() or {} for folder in (self._home, self.folder))
        return old.get("run_id") != new.get("run_id")

    def is_of(self, fingerprint: Fingerprint) -> bool:
        with suppress(JobError):
            return self.folder.check(fingerprint, overwrite=False) is not None
        return False

    def begin(self, *, with_work: bool) -> RunFolder:
        """The caller writes the manifest."""
        self.discard()
        self.folder.path.mkdir()
        if with_work and self._home.work.exists():
            shutil.copytree(self._home.work, self.folder.work, copy_function=_link)
        return self.folder

    def move_in(self) -> None:
        """It stays whole until its copy is, so after a crash this is called again."""
        home, new = self._home, self.folder
        if home.work.exists():
            shutil.rmtree(home.work)
        self._sync()
        # Without symbolic links, as in an object store, there is a moment in which no summary vouches for the files.
        try:
            _switch_at_once(home.outputs, new.path)
        except OSError:
            home.summary.unlink(missing_ok=True)
        for file in home.outputs:
            if (source := new.path / file.name).exists():
                _put(file, _link, source)
            else:
                file.unlink(missing_ok=True)
        for scratch in list(new.path.glob(".switch-*")):
            shutil.rmtree(scratch)
        self._sync()
        shutil.copytree(new.work, home.work, copy_function=_link)
        sync_folder(home.path)
        self._sync()
        self.discard()

    def discard(self) -> None:
        if self.folder.path.exists():
            self.folder.manifest.unlink(missing_ok=True)
            self._sync()
            shutil.rmtree(self.folder.path)
            self._sync()


def _switch_at_once(files: Sequence[Path], new: Path) -> None:
    """No system renames several files at once. So each becomes a link through one link, and that one is turned."""
    old = Path(mkdtemp(prefix=".switch-", dir=new))
    old.chmod(new.stat().st_mode)
    (turning := old / "current").symlink_to(".", target_is_directory=True)
    for file in files:
        if file.exists():
            _link(file.resolve(), old / file.name)
        _put(file, os.symlink, turning.relative_to(file.parent) / file.name)
    _put(turning, os.symlink, Path(".."))


def _put(path: Path, link: Callable[[Path, Path], None], source: Path) -> None:
    spare = path.with_name(f".{path.name}.partial")
    spare.unlink(missing_ok=True)
    link(source, spare)
    spare.replace(path)
    spare.unlink(missing_ok=True)  # A rename between two names of one file leaves both.


def _link(source: str | Path, target: str | Path) -> None:
    """A run never changes a file in place, so two folders can share it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
