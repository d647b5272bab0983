"""Putting a staged group in the place of a result, so that no reader ever sees a mixture."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from knnpipe.results.outputs import STAGED_GROUP
from knnpipe.results.schema import GROUP_METADATA, Manifest, chunk_keys, read_record
from knnpipe.storage import Folder, LocalFolder

NOTICE_PREFIX = "publishing-"
_BATCH = 256  # files changed between two looks at the lease


def by_renaming(
    run: Folder, result: LocalFolder, metadata: Mapping[str, bytes], confirm: Callable[[], None]
) -> None:
    """Swap whole folders. A folder cannot be renamed onto another, so the old one moves first."""
    run.write_all({f"{STAGED_GROUP}/{key}": data for key, data in metadata.items()})
    run.remove_folder("replaced")
    confirm()
    if result.exists():
        os.rename(result.address, run.child("replaced").address)
    os.rename(run.child(STAGED_GROUP).address, result.address)


def by_copying(
    run: Folder,
    result: Any,
    work: Folder,
    metadata: Mapping[str, bytes],
    confirm: Callable[[], None],
) -> None:
    """Without renames, take the old group apart from the top, and build the new from below.

    A notice in the work folder lists both groups' files, so that after a kill the next run can
    tell that what is left is knnpipe's.
    """
    records = map(read_record, (metadata[GROUP_METADATA], result.read(GROUP_METADATA)))
    manifests = [record["arrays"] for record in records if record is not None]
    work.write(NOTICE_PREFIX + uuid.uuid4().hex, json.dumps(manifests).encode())

    def in_batches(change: Callable[[list[str]], None], keys: Iterable[str]) -> None:
        listed = list(keys)
        for start in range(0, len(listed), _BATCH):
            confirm()
            change(listed[start : start + _BATCH])

    for keys in _top_down(result.files()):
        in_batches(result.remove_files, keys)
    staged = run.child(STAGED_GROUP)
    in_batches(lambda keys: result.copy_from(staged, keys), chunk_keys(manifests[0]))
    for keys in reversed(_top_down(metadata)):
        in_batches(lambda keys: result.write_all({key: metadata[key] for key in keys}), keys)


def _top_down(keys: Iterable[str]) -> list[list[str]]:
    """Sort files into layers: the group's metadata, its members', theirs, and the chunks."""
    layers: list[list[str]] = [[], [], [], []]
    for key in keys:
        layers[key.count("/") if key.endswith(GROUP_METADATA) else -1].append(key)
    return layers


def interrupted_manifests(work: Folder) -> list[Manifest]:
    """Return the manifests of the groups that a killed run may have left pieces of."""
    notices = (work.read(key) for key in work.entries() if key.startswith(NOTICE_PREFIX))
    return [manifest for notice in notices if notice for manifest in json.loads(notice)]
