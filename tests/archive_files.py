"""Files for downloads to fetch without a network."""

import zipfile


def write_zip(path, members):
    """A zip archive of the bytes in `members`, and its `file:` URL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path.as_uri()


def files_in(folder):
    """The content of every file below `folder`, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
