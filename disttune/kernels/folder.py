"""A folder of compiled kernels. It has a subfolder for each binary, and no index that writers would have to share.

    NAME-KEY/manifest.json      the digest of each file, and the stack that built it
    NAME-KEY/DIGEST-FILE        a file that Triton loads
    NAME-KEY/DIGEST.claim       a reason to keep it

Every file appears whole, by a rename, and the manifest comes last. Two writers may have different bytes for one key.
Their files then have different names, so whichever manifest stays is right.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from disttune.kernels.claims import Claim, digest
from disttune.triton_internals.cache_manager import Binary

FORMAT = 1
_MANIFEST, _LOCK = "manifest.json", ".disttune-lock"
_SUBFOLDER = re.compile(r"\w*-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"[0-9a-f]{16}-.+|[0-9a-f]{32}\.(claim|tmp)")
_LOCK_WAIT_S = 10.0
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class DamageError(Exception):
    pass


class KernelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))

    def find(self, key: str, name: str) -> dict[str, str] | None:
        """The path of each of a binary's files, all checked. Raises DamageError."""
        place = self._place(key, name)
        if not os.path.exists(place / _MANIFEST):
            return None
        try:
            manifest = _manifest_in(place)
            digests = manifest["files"]
            if manifest["digest"] != _digest_of(key, name, digests):
                raise DamageError(f"{place / _MANIFEST} is damaged")
            paths = {file: place / _stored_name(file, expected) for file, expected in digests.items()}
            for file, path in paths.items():
                if hashlib.sha256(path.read_bytes()).hexdigest() != digests[file]:
                    raise DamageError(f"{path} is damaged")
        except OSError as error:
            raise DamageError(f"{error.filename} can't be read ({error.strerror})") from error
        except _MALFORMED as error:
            raise DamageError(f"{place / _MANIFEST} is damaged") from error
        return {file: str(path) for file, path in paths.items()}

    def add(self, binary: Binary, claim: Claim) -> None:
        """A sound copy that is there already stays, and a damaged one is replaced."""
        key, name, files, stack = binary
        place = self._place(key, name)
        with self._locked(fcntl.LOCK_SH):
            place.mkdir(parents=True, exist_ok=True)
            _write(place / f"{claim.name}.claim", claim.encode())
            with contextlib.suppress(DamageError):
                if self.find(key, name) is not None:
                    return
            digests = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}
            for file, data in files.items():
                _write(place / _stored_name(file, digests[file]), data)
            manifest = {"format": FORMAT, "stack": stack, "files": digests, "digest": _digest_of(key, name, digests)}
            _write(place / _MANIFEST, json.dumps(manifest, indent=1).encode())

    def prune(self, has_ended: Callable[[Claim], bool]) -> None:
        """Remove each binary whose last claim has ended. Without the lock, a writer might be about to claim it."""
        with self._locked(fcntl.LOCK_EX) as is_locked:
            for place in self._places() if is_locked else ():
                claims = list(place.glob(f"{'[0-9a-f]' * 32}.claim"))
                ended = [path for path in claims if _has_ended(path, has_ended)]
                if ended and ended == claims:
                    _remove(place)
                for path in ended:
                    path.unlink(missing_ok=True)

    def stacks(self) -> list[dict[str, str]]:
        """One for each binary."""
        stacks = []
        for place in self._places():
            with contextlib.suppress(OSError, DamageError, *_MALFORMED):
                stacks.append(dict(_manifest_in(place)["stack"]))
        return stacks

    def count_kernels(self) -> int:
        return sum((place / _MANIFEST).exists() and not any(place.glob("*.so")) for place in self._places())

    def obstacle(self, *, writes: bool) -> str | None:
        """Why it can't be used, if it can't. For a writer it is created."""
        try:
            if writes:
                with contextlib.suppress(FileExistsError):  # the next step has the better message
                    self.path.mkdir(parents=True)
                tempfile.TemporaryFile(dir=self.path).close()
            os.listdir(self.path)
        except OSError as error:
            return f"{self.path}: can't be {'written' if writes else 'read'} as a folder of kernels: {error.strerror}"
        return None

    def _place(self, key: str, name: str) -> Path:
        label = re.sub(r"\W", "_", name.partition(".")[0], flags=re.ASCII).strip("_")[:100]
        return self.path / f"{label}-{digest(f'{FORMAT} {key} {name}')}"

    def _places(self) -> list[Path]:
        places = (place for place in self.path.glob("*-*") if _SUBFOLDER.fullmatch(place.name))
        return sorted(place for place in places if not place.is_symlink())

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[bool]:
        """Yields False if the file system has no locks, or their holder is stuck."""
        with contextlib.ExitStack() as exits:
            is_locked, deadline = False, time.monotonic() + _LOCK_WAIT_S
            with contextlib.suppress(OSError):
                descriptor = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                exits.callback(os.close, descriptor)
                while not is_locked and time.monotonic() < deadline:
                    try:
                        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                    except BlockingIOError:
                        time.sleep(0.01)
                    else:
                        exits.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may have a copy
                        is_locked = True
            yield is_locked


def _manifest_in(place: Path) -> Any:
    return json.loads((place / _MANIFEST).read_bytes())


def _digest_of(key: str, name: str, digests: dict[str, str]) -> str:
    """Shows a manifest that has lost a line, or that belongs to another binary."""
    return digest(repr((key, name, sorted(digests.items()))))


def _stored_name(file: str, file_digest: str) -> str:
    """Triton goes by a file's suffix."""
    return f"{file_digest[:16]}-{os.path.basename(file)}"


def _write(path: Path, data: bytes) -> None:
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _has_ended(path: Path, has_ended: Callable[[Claim], bool]) -> bool:
    try:
        return has_ended(Claim.decode(path.read_bytes()))
    except (OSError, *_MALFORMED):
        return False


def _remove(place: Path) -> None:
    """The manifest first, so that a kill leaves a binary that is absent, not damaged. Others' files stay."""
    (place / _MANIFEST).unlink(missing_ok=True)
    for path in sorted(place.iterdir(), key=lambda path: path.suffix == ".claim"):
        if _OWN_FILE.fullmatch(path.name):
            path.unlink()
    if not any(place.iterdir()):
        place.rmdir()
