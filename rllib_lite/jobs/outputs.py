"""Writing an export or a report where the user chooses. Only our own earlier output is replaced."""

import contextlib
import json
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from rllib_lite.errors import InputError
from rllib_lite.storage import storage_at
from rllib_lite.storage.places import Place

REPORT_TITLE = "<title>rllib-lite report</title>"
"""Every report has this title, by which it is later recognised as ours."""
_FOLDER_LIST = "rllib-lite-export.json"
"""In an exported folder, the list of the files that we wrote."""


def is_our_output(out: Place) -> bool:
    """Whether the file `out` is a report or an exported policy that we wrote."""
    ending = Path(out.name).suffix.lower()
    try:
        if ending == ".pt2" and isinstance(out, Path):
            with zipfile.ZipFile(out) as archive:
                return any(name.endswith("/extra/rllib_lite") for name in archive.namelist())
        if ending == ".onnx":
            content = out.read_bytes()
            return b"rllib_lite" in content and b'{"format": "policy", "version": ' in content
        head = out.read_bytes()[:1000]
    except (OSError, zipfile.BadZipFile):
        return False
    return head.startswith(b"<!doctype html>\n") and REPORT_TITLE.encode() in head


def check_replaceable(out: Place, force: bool) -> None:
    """Refuse to write to `out` if that would replace something of the user's."""
    is_link = isinstance(out, Path) and out.is_symlink()
    if force or not (is_link or out.exists()):
        return
    if isinstance(out, Path) and out.is_dir():
        is_ours = _exported_files(out) is not None or not any(out.iterdir())
    else:
        is_ours = is_our_output(out)
    if not is_ours:
        raise _not_ours(out)


@contextlib.contextmanager
def replacing(out: Place, force: bool = False) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which then takes the place of `out`.

    Without `force`, an `out` that we did not write is refused.
    """
    check_replaceable(out, force)
    if not isinstance(out, Path):  # It is in a bucket.
        storage = storage_at(out.parent)
        with storage.draft(out.name) as draft:
            yield draft
            storage.write(out.name, draft.replace)
        return
    folder = out.with_name(f".{secrets.token_hex(8)}.tmp")
    draft = folder / "draft"
    try:
        folder.mkdir()
        yield draft
        if draft.is_dir():
            _move_folder(draft, out, force)
        else:
            draft.replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_folder(draft: Path, out: Path, force: bool) -> None:
    """Put the files of `draft` into `out`, in place of an earlier export's. Other files stay."""
    names = sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())
    if not out.is_dir():
        _list_files(draft, names)
        out.unlink(missing_ok=True)  # A file, which only `force` lets pass.
        draft.replace(out)
        return
    earlier = _exported_files(out) or set()
    for name in names:
        if (out / name).exists() and name not in earlier and not force:
            raise _not_ours(out / name)
    _list_files(out, sorted(earlier.union(names)))  # So that a kill leaves none of ours unlisted.
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)
    for name in earlier.difference(names):
        (out / name).unlink(missing_ok=True)
    _list_files(out, names)


def _list_files(folder: Path, names: list[str]) -> None:
    """Record `names` in `folder` as the files that an export wrote."""
    listing = {"format": "export", "version": 1, "files": names}
    (folder / _FOLDER_LIST).write_text(json.dumps(listing, indent=1))


def _exported_files(folder: Path) -> set[str] | None:
    """The files in `folder` that an earlier export wrote. None if it is no export of ours."""
    try:
        listed = set(json.loads((folder / _FOLDER_LIST).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    # Only paths that are inside the folder count, so that an altered list cannot lead out of it.
    present = {str(path.relative_to(folder)) for path in folder.rglob("*")}
    return listed & present


def _not_ours(out: Place) -> InputError:
    return InputError(
        f"{out} exists, and rllib-lite did not write it; give another name, or add --force to "
        "write over it"
    )
