"""Finds the compiles that fell back to eager execution, in any process that a check started."""

import re

from acceptance.gpu.findings import Finding

# Oarlock's warning, and Dynamo's at its limit of recompiles and for an error that it suppresses.
# Only text can be had from the processes that a test starts.
_WARNINGS = re.compile(r"(Cannot compile here, so|torch\._dynamo hit config\.|WON'T CONVERT).*")


def find_fallbacks(*folders):
    """Yields a failure for each kind of such warning that is in a log under the folders."""
    found = {}
    for folder in folders:
        for file in sorted(folder.rglob("*.log")):
            if file.is_file():
                for match in _WARNINGS.finditer(file.read_text(errors="replace")):
                    found.setdefault(match[1], match[0])
    for warning in found.values():
        yield Finding("a compile fell back to eager", "failed", warning)
