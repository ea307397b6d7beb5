"""A server on loopback that speaks the little of S3, Google Cloud and Azure that a store uses.

It also hands its objects out as a web server would, and plays the instance metadata address.
"""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Fri, 01 Jan 2027 00:00:00 GMT"


class Cloud(ThreadingHTTPServer):
    """`mishap(handler)` sees each request first. If it returns true, it has dealt with it."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.mishap = {}, [], lambda handler: False
        self.lock = threading.Lock()


@contextlib.contextmanager
def serving():
    with Cloud() as cloud:
        threading.Thread(target=cloud.serve_forever, args=[0.01], daemon=True).start()
        yield cloud
        cloud.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        address = urlsplit(self.path)
        self.key, self.query = unquote(address.path)[1:], parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.key, self.headers))
        if not self.server.mishap(self):
            self.answer()

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_request

    def answer(self):
        objects = self.server.objects
        if self.command == "PUT":
            self.reply(200) if self.store() else self.refuse(412, "PreconditionFailed")
        elif "delimiter" in self.query:
            self.reply(200, self.listing().encode())
        elif self.key not in objects:
            self.refuse(404, "NoSuchKey")
        elif self.command == "DELETE":
            del objects[self.key]
            self.reply(204)
        elif "Range" not in self.headers:
            self.reply(200, objects[self.key])
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            whole = objects[self.key]
            if part := whole[first : last + 1]:
                span = f"bytes {first}-{first + len(part) - 1}/{len(whole)}"
                self.reply(206, part, {"Content-Range": span})
            else:
                self.refuse(416, "InvalidRange")

    def store(self):
        only_new = "If-None-Match" in self.headers or "x-goog-if-generation-match" in self.headers
        with self.server.lock:
            if only_new and self.key in self.server.objects:
                return False
            self.server.objects[self.key] = self.body
            return True

    def listing(self):
        bucket, prefix = f"{self.key}/", self.query.get("prefix", [""])[0]
        files, folders = {}, set()
        for key, content in list(self.server.objects.items()):
            if key.startswith(bucket + prefix):
                name, slash, _ = key.removeprefix(bucket + prefix).partition("/")
                name = escape(prefix + name + slash)
                folders.add(name) if slash else files.update({name: len(content)})
        if "restype" in self.query:
            entries = [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders] + [
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
                f"<Content-Length>{size}</Content-Length><Content-Type/></Properties></Blob>"
                for name, size in files.items()
            ]
            return f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        entries = [f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders] + [
            f"<Contents><Key>{name}</Key><Size>{size}</Size>"
            "<LastModified>2027-01-01T00:00:00Z</LastModified></Contents>"
            for name, size in files.items()
        ]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"

    def refuse(self, status, code, message=""):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return self.reply(status, body.encode())

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": DATE}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def hang_up(self):
        self.close_connection = True
        return True

    def log_message(self, *_):
        pass
