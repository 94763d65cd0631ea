"""A Hugging Face hub on loopback with one repository, for the real huggingface_hub client to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

REPO = "local/stand-in"


def _entry(name, body):
    return {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path)
        if REPO not in path:  # the hub does not tell a stranger whether a repository is private or absent
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            revision = path.partition("?")[0].rpartition("/")[2]
            commit = hub.commits[-1] if revision == "main" else revision
            files = {
                str(file.relative_to(hub.folder)): file for file in hub.folder.rglob("*") if file.is_file()
            }
            if "/tree/" in path:
                info = [_entry(name, file.read_bytes()) for name, file in files.items()]
            else:
                info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            if commit in hub.commits:
                self.reply(200, {}, json.dumps(info).encode())
            else:
                self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif hub.gate_status:
            self.reply(hub.gate_status, {"X-Error-Code": "GatedRepo"})
        else:
            commit, _, name = path.partition("/resolve/")[2].partition("/")
            commit = hub.commits[-1] if commit == "main" else commit
            body = (hub.folder / name).read_bytes()
            hub.fetched.add(name)
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_server(folder, cache):
    """Serves `folder` as `REPO`. `.fetched` names the files asked for, and `.gate_status` refuses them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub, pytest.MonkeyPatch.context() as patch:
        hub.folder, hub.cache, hub.commits, hub.fetched, hub.gate_status = folder, cache, ["a" * 40], set(), 0
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # before version 1, the second has its own copy
            patch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url(REPO, "config.json").startswith(url), "downloads would leave this machine"
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
