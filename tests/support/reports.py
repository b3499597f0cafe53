"""Run folders with chosen contents."""

import json

from oarlock.settings.reading.formats import dump_yaml
from oarlock.tracking.run_folder import RunFolder


def write_run(path, records=(), events=(), settings=None, outputs=None):
    folder = RunFolder(path)
    folder.outputs.mkdir(parents=True)
    folder.write_settings(dump_yaml(settings or {"seed": 0}))
    folder.metrics.write_text("".join(json.dumps({"split": "train"} | r) + "\n" for r in records))
    folder.events.write_text("".join(json.dumps(event) + "\n" for event in events))
    for name, value in (outputs or {}).items():
        file = folder.outputs / name
        file.write_text(value, "utf-8") if isinstance(value, str) else value.save(file)
    return folder.path
