"""Copies a repaired wheel, with the licences of its bundled libraries: add_licenses.py WHEEL FOLDER

The texts are those of the Debian packages that the libraries came from.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from auditwheel.wheeltools import InWheel

COMMON_TEXTS = Path("/usr/share/common-licenses")  # which a package's own file only names


def copyright_file(library):
    name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name)  # as it was before auditwheel
    owner = re.match(r"([\w.+-]+):\w+: /", subprocess.getoutput(f"dpkg-query --search '*/{name}'"))
    return owner and Path("/usr/share/doc", owner[1], "copyright")


def add_licenses(root):
    folder = next(root.glob("*.dist-info")) / "licenses/bundled"
    folder.mkdir(parents=True)
    for library in root.glob("*.libs/*"):
        if not (file := copyright_file(library)):
            print(f"No Debian package has {library.name}; add its licence.", file=sys.stderr)
            continue
        shutil.copyfile(file, folder / f"{library.name}.txt")
        for name in re.findall(rf"{COMMON_TEXTS}/([\w.-]*\w)", file.read_text(errors="replace")):
            shutil.copyfile(COMMON_TEXTS / name, folder / name)


if __name__ == "__main__":
    wheel, output = map(Path, sys.argv[1:])
    with InWheel(wheel, output / wheel.name) as unpacked:
        add_licenses(unpacked)
