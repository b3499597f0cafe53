"""Reads back what trackers have stored, and stands in for the W&B server on loopback."""

import contextlib
import csv
import gzip
import json
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "0123456789abcdef" * 2 + "5ec2e7ab"


def csv_rows(run):
    with open(Path(run, "trackers/metrics.csv"), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def board(run):
    """TensorBoard's own reader, told to hide no doubled step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sizes = {"scalars": 0, "images": 0, "tensors": 0}
    folder = str(Path(run, "trackers/tensorboard"))
    return EventAccumulator(folder, sizes, purge_orphaned_data=False).Reload()


def _entries(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, and entries that may span them."""
    content = path.read_bytes()
    at = 7
    entry = b""
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<4xHB", content, at)
        entry += content[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4) and at <= len(content):
            yield entry
            entry = b""


def offline_runs(run):
    """For each start, the id of its W&B run and the rows of its history."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(run).glob("trackers/wandb/offline-run-*/*.wandb")):
        found = [Record.FromString(entry) for entry in _entries(path)]
        rows = [
            {"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in record.history.item}
            for record in found
            if record.HasField("history")
        ]
        yield next(record.run.run_id for record in found if record.HasField("run")), rows


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _answer(self, body=None, status=200):
        text = json.dumps(body or {}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        return body

    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self._answer(status=403)

    do_GET = do_CONNECT

    def do_PUT(self):
        self.server.files[self.path.removeprefix("/upload/")] = self._body()
        self._answer()

    def do_POST(self):
        body = self._body()
        server = self.server
        if self.path == "/graphql":
            server.credentials.add(self.headers.get("Authorization"))
            if server.refuses:
                return self._answer({"errors": [{"message": "not logged in"}]}, 401)
            asked = json.loads(body)
            name = re.search(r"(?:query|mutation)\s+(\w+)", asked["query"])[1]
            return self._answer({"data": server.data(name, asked.get("variables") or {})})
        if self.path.endswith("/file_stream"):
            server.stream(self.path.split("/")[-2], json.loads(body))
            return self._answer({"exitcode": None, "limits": {}})
        return self.do_CONNECT()


class Server(ThreadingHTTPServer):
    """It keeps every row that it is sent, so a doubled step shows."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.files = {}
        self.credentials = set()
        self.refuses = False
        self.bodies = []
        self.strays = []

    def handle_error(self, *_):
        """A client has been killed."""

    def environment(self, folder):
        """It is also the proxy, which refuses and notes whatever is meant for another host."""
        places = {f"WANDB_{name}_DIR": str(folder) for name in ("CONFIG", "CACHE", "DATA")}
        proxies = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
        return (
            places
            | dict.fromkeys(proxies, self.url)
            | {
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
                "NETRC": str(Path(folder, "netrc")),
                "WANDB_API_KEY": KEY,
                "WANDB_BASE_URL": self.url,
                "WANDB_ERROR_REPORTING": "false",
                "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
                "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "0.1",
            }
        )

    def stream(self, name, sent):
        rows = sent.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.runs[name]["history"] += map(json.loads, rows)
        self.runs[name]["exit"] = sent.get("exitcode", self.runs[name].get("exit"))

    def data(self, query, given):
        project = {"id": "1", "name": given.get("project"), "entity": {"id": "1", "name": "team"}}
        if query == "Viewer":
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
        if query == "UpsertBucket":
            name = given.get("name") or given["id"]
            run = self.runs.setdefault(name, {"history": []})
            run |= {key: value for key, value in given.items() if value is not None}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": bucket | {"project": project}, "inserted": True}}
        if query == "RunResumeStatus":
            return {"model": project | {"bucket": self._resumed(given["name"])}}
        if query == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {}

    def _resumed(self, name):
        if name not in self.runs:
            return None
        history = self.runs[name]["history"]
        return {
            "id": name,
            "name": name,
            "config": self.runs[name].get("config", "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(history[-1] if history else {}),
            "historyLineCount": len(history),
            "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "eventsTail": "[]",
            "tags": [],
        }


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert server.strays == []
