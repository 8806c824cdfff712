"""List every distinct version of upstream's functions in a clone, check each, and add those that pass.

It runs the functions that it checks, so give it only code that you trust. A check can miss an edit that its
inputs do not reach: read what is new (`--show`) before you commit it.
"""

import argparse
import json
import sys
from pathlib import Path

from yolo_kernels.families.fingerprints import FORMAT_VERSION, read_versions
from yolo_kernels.files import writing

from . import catalogue, history, releases


def main():
    parser = argparse.ArgumentParser("python -m tests.known_versions", description=__doc__)
    parser.add_argument(
        "source",
        type=Path,
        help="a clone of YOLOv5 or YOLOv3, or an installed `yolov5` or `ultralytics` package",
    )
    parser.add_argument(
        "--since", metavar="COMMIT", help="read the history from here to HEAD, and not the files"
    )
    parser.add_argument("--name", help="what to call the source in known.json; by default its folder's name")
    parser.add_argument("--show", action="store_true", help="print the code of each new version")
    parser.add_argument("--add", action="store_true", help="add the new versions that pass to known.json")
    arguments = parser.parse_args()
    if (arguments.source / "nn/tasks.py").is_file():
        if arguments.since or arguments.source.resolve().name != "ultralytics":
            parser.error(
                "the `ultralytics` package is checked by importing it: give its folder, and no --since"
            )
        sys.path.insert(0, str(arguments.source.resolve().parent))
        found = releases.judge()
    elif (arguments.source / "models/yolo.py").is_file():
        found = _versions_in_clone(arguments)
    else:
        parser.error(f"{arguments.source} has neither models/yolo.py nor nn/tasks.py")

    files, listed = {}, set()
    for version in found:
        role = version.place.role.name
        if version.digest and (role, version.digest) in listed:
            continue
        listed.add((role, version.digest))
        file = version.place.role.file
        known = files.setdefault(file, read_versions(file)).setdefault(role, {})
        status = "fails" if version.traits is None else "known" if version.digest in known else "new"
        print(f"{role:10} {status:5} {version.seen}: {version.failure or version.traits}")
        if status == "new":
            known[version.digest] = {"seen": version.seen, "traits": version.traits._asdict()}
            print(version.source if arguments.show else "", end="")
    for file, roles in files.items() if arguments.add else ():
        with writing(file, "w") as output:
            output.write(_one_version_a_line(roles))


def _versions_in_clone(arguments):
    name = arguments.name or arguments.source.resolve().name
    if arguments.since:
        snapshots = (
            (f"{name} {label}", read) for label, read in history.commits(arguments.source, arguments.since)
        )
    else:
        snapshots = [(name, history.folder(arguments.source))]
    for excerpt in sorted(catalogue.excerpts(snapshots), key=lambda excerpt: excerpt[0].role.name):
        yield from catalogue.judge_all(*excerpt)


def _one_version_a_line(roles):
    tables = [
        f"{json.dumps(role)}: {{\n"
        + ",\n".join(f' "{key}": {json.dumps(entry)}' for key, entry in known.items())
        + "\n}"
        for role, known in sorted(roles.items())
    ]
    return f'{{"version": {FORMAT_VERSION}, "roles": {{\n' + ",\n".join(tables) + "\n}}\n"


if __name__ == "__main__":
    main()
