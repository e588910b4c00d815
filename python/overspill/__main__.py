"""The `overspill` command of a wheel: this process becomes the program in the package."""

import os
import sys
from typing import NoReturn

from . import _reader
from ._prefix import PREFIX


def main() -> NoReturn:
    os.environ["OVERSPILL_DATASET_READER"] = _reader.command()
    os.execv(PREFIX / "bin/overspill", ["overspill", *sys.argv[1:]])


if __name__ == "__main__":
    main()
