"""A Hugging Face hub, to serve on loopback."""

import hashlib
import json
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"


class Hub(SimpleHTTPRequestHandler):
    """As much of the hub's interface as its clients use, for the folders that it serves."""

    commit = COMMIT

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        parts = parts if parts[0] in ("api", "datasets") else ["models", *parts]
        is_api = parts[0] == "api"
        name = "/".join(parts[1 + is_api : 3 + is_api])
        rest = parts[3 + is_api :]
        folder = Path(self.directory, name)
        paths = filter(Path.is_file, folder.rglob("*"))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        tree = [
            {
                "type": "file",
                "path": file,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            for file, content in files.items()
        ]
        content = files.get("/".join(rest[2:]))
        if is_api and files:
            about = {"id": name, "sha": self.commit, "siblings": [{"rfilename": f} for f in files]}
            is_listing = rest[:1] in (["tree"], ["paths-info"])
            content = None if rest[2:] else json.dumps(tree if is_listing else about).encode()
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content or b"")

    do_HEAD = do_POST = do_GET
