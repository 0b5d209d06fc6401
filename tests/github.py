"""The releases part of GitHub's REST API on loopback, as its documentation describes it."""

import hashlib
import itertools
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "ghp_not_a_real_token"
PAGE = 2


class GitHub(ThreadingHTTPServer):
    """Each of `faults` is (a pattern for "METHOD PATH", a status, headers, what happens all the same)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.releases, self.assets, self.faults, self.requests = [], {}, [], []
        self.ids, self.digests, self.immutable = itertools.count(1), True, False
        self.before = lambda line: None

    def content(self):
        return {asset["name"]: asset["content"] for asset in self.assets.values()}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        line, hub = f"{self.command} {self.path}", self.server
        hub.requests.append(line)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.before(line)
        fault = next((fault for fault in hub.faults if re.search(fault[0], line)), None)
        if fault:
            hub.faults.remove(fault)
            if fault[3]:
                self.route(fault[3])
            status, headers, value = fault[1], fault[2], {"message": "A fault"}
        else:
            status, headers, value = self.route("uploaded")
        if status is None:
            return
        content = value if isinstance(value, bytes) else json.dumps(value).encode() * (status != 204)
        self.send_response(status)
        for name, text in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = respond

    def shown(self, number):
        asset, hub = self.server.assets[number], self.server
        tag = "untagged-1f" if hub.releases[-1]["draft"] else hub.releases[-1]["tag_name"]
        return {
            "id": number,
            "name": asset["name"],
            "state": asset["state"],
            "digest": f"sha256:{hashlib.sha256(asset['content']).hexdigest()}" if hub.digests else None,
            "url": f"{hub.url}/repos/o/r/releases/assets/{number}",
            "browser_download_url": f"{hub.url}/download/{tag}/{asset['name']}",
        }

    def paged(self, items, path, query):
        page = int(query.get("page", ["1"])[0])
        more = (
            {"Link": f'<{self.server.url}{path}?page={page + 1}>; rel="next"'} if items[page * PAGE :] else {}
        )
        return 200, more, items[(page - 1) * PAGE : page * PAGE]

    def route(self, state):
        hub, parts = self.server, urlsplit(self.path)
        query, missing = parse_qs(parts.query), (404, {}, {"message": "Not Found"})
        if parts.path.startswith("/storage/"):
            return 200, {}, hub.assets[int(parts.path[9:])]["content"]
        if self.headers.get("Authorization") not in (f"Bearer {TOKEN}", *[None] * (self.command == "GET")):
            return 401, {}, {"message": "Bad credentials"}
        if not (match := re.fullmatch(r"(/uploads)?/repos/o/r/releases/?(.*)", parts.path)):
            return missing
        public = [release for release in hub.releases if not release["draft"]]
        match self.command, match[2].split("/"):
            case "GET", [""]:
                return self.paged(hub.releases, parts.path, query)
            case "POST", [""]:
                number, given = next(hub.ids), {"draft": False} | json.loads(self.body)
                if any(release["tag_name"] == given["tag_name"] for release in public):
                    return 422, {}, {"errors": [{"code": "already_exists"}]}
                url = f"{hub.url}/uploads/repos/o/r/releases/{number}/assets{{?name,label}}"
                hub.releases.append(
                    given
                    | {"id": number, "upload_url": url, "url": f"{hub.url}/repos/o/r/releases/{number}"}
                    | {"immutable": hub.immutable and not given["draft"]}
                )
                return 201, {}, hub.releases[-1]
            case "PATCH", [_]:
                hub.releases[-1] |= json.loads(self.body) | {"immutable": hub.immutable}
                return 200, {}, hub.releases[-1]
            case "POST", [_, "assets"] if hub.releases[-1]["immutable"]:
                return 422, {}, {"message": "Cannot upload assets to an immutable release."}
            case "GET", ["tags", tag]:
                return next(((200, {}, each) for each in public if each["tag_name"] == unquote(tag)), missing)
            case "GET", [_, "assets"]:
                return self.paged([self.shown(number) for number in hub.assets], parts.path, query)
            case "POST", [_, "assets"]:
                if query["name"][0] in hub.content():
                    return 422, {}, {"errors": [{"code": "already_exists"}]}
                content = self.body if state == "uploaded" else b""
                hub.assets[number := next(hub.ids)] = {
                    "name": query["name"][0],
                    "state": state,
                    "content": content,
                }
                return 201, {}, self.shown(number)
            case _, ["assets", number] if int(number) not in hub.assets:
                return missing
            case "GET", ["assets", number] if self.headers["Accept"] == "application/octet-stream":
                return 302, {"Location": f"{hub.url}/storage/{number}"}, b""
            case "GET", ["assets", number]:
                return 200, {}, self.shown(int(number))
            case "PATCH", ["assets", number]:
                hub.assets[int(number)]["name"] = json.loads(self.body)["name"]
                return 200, {}, self.shown(int(number))
            case "DELETE", ["assets", number]:
                del hub.assets[int(number)]
                return 204, {}, None
        return missing

    def log_message(self, *args):
        pass
