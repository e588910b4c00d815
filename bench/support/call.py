"""The far end of Bench.python: calls a function, and prints its result as the last line."""

import json
import os
import pkgutil
import sys

result = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
print("\n" + json.dumps(result), flush=True)
os._exit(0)  # exit handlers would print after it
