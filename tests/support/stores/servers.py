"""S3 servers on loopback for the tests, and a proxy that injects faults on the way to them.

The server is SeaweedFS if `weed` is on the PATH, and otherwise a stand-in in memory. An answer is a
tuple of status, headers and body.
"""

import contextlib
import hashlib
import http.client
import os
import re
import shutil
import subprocess
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from ray_nodes import free_port, kill_tree
from runs import eventually

BUCKET = "runs"
SECRET = "a-secret-that-is-never-stored"


def variables(port):
    """The AWS_* variables that lead to the server on `port`."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def error(status, code):
    """An S3 error answer. It quotes the secret key, so that tests see if a message repeats it."""
    return status, {}, f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self)
        if not answer:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *client):
        """Stay silent, since tests kill clients in the middle of a request."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class StandIn(_Server):
    """One bucket in memory, which lists 50 keys to a page."""

    def __init__(self):
        self.objects = {}
        """By key: the headers, the body, and the time of writing."""
        self.uploads = {}
        """By upload id: the headers of its first request, and its parts by number."""
        self.lock = threading.Lock()
        super().__init__()

    def answer(self, request):
        url = urlsplit(request.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        if bucket != BUCKET:
            return error(404, "NoSuchBucket")
        with self.lock:
            if "upload" in url.query.partition("prefix=")[0]:
                return self._upload(key, request, dict(parse_qsl(url.query)))
            if request.command == "POST":
                return self._delete(request.body)
            if request.command == "PUT":
                return self._put(key, request.headers, request.body)
            if not key:
                return 200, {}, self._list(dict(parse_qsl(url.query))).encode()
            return self._get(key, request.headers)

    def _delete(self, request_body):
        keys = re.findall("<Key>(.*?)</Key>", request_body.decode())
        for key in keys:
            self.objects.pop(key, None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()

    def _get(self, key, request_headers):
        if key not in self.objects:
            return error(404, "NoSuchKey")
        headers, body, _ = self.objects[key]
        byte_range = re.match(r"bytes=(\d+)-(\d+)", request_headers.get("Range", ""))
        if not byte_range:
            return 200, headers, body
        first = int(byte_range[1])
        last = min(int(byte_range[2]), len(body) - 1)
        range_header = {"content-range": f"bytes {first}-{last}/{len(body)}"}
        return 206, headers | range_header, body[first : last + 1]

    def _upload(self, key, request, query):
        """One request of a multipart upload."""
        if "uploadId" not in query:
            upload_id = os.urandom(8).hex()
            self.uploads[upload_id] = request.headers, {}
            return 200, {}, f"<Result><UploadId>{upload_id}</UploadId></Result>".encode()
        if query["uploadId"] not in self.uploads:
            return error(404, "NoSuchUpload")
        if request.command == "PUT":
            self.uploads[query["uploadId"]][1][int(query["partNumber"])] = request.body
            return 200, {"etag": f'"{query["partNumber"]}"'}, b""
        headers, parts = self.uploads.pop(query["uploadId"])
        if request.command == "DELETE":
            return 204, {}, b""
        _, etag, _ = self._put(key, headers, b"".join(parts[number] for number in sorted(parts)))
        return 200, {}, f"<Result><ETag>{etag['etag']}</ETag></Result>".encode()

    def _put(self, key, request_headers, body):
        etag = self.objects[key][0]["etag"] if key in self.objects else None
        if (request_headers["If-None-Match"] and etag) or request_headers.get(
            "If-Match", etag
        ) != etag:
            return error(412, "PreconditionFailed")
        headers = {
            name: value for name, value in request_headers.items() if name.startswith("x-amz-meta")
        }
        source = request_headers["x-amz-copy-source"]
        if source:
            headers, body, _ = self.objects[unquote(source).strip("/").partition("/")[2]]
        etag = {"etag": f'"{hashlib.md5(body).hexdigest()}"'}
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.objects[key] = headers | etag | {"last-modified": formatdate(usegmt=True)}, body, when
        return 200, etag, b"<CopyObjectResult></CopyObjectResult>" if source else b""

    def _list(self, query):
        prefix = query.get("prefix", "")
        entries = {}
        for key, (headers, body, when) in self.objects.items():
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in query:
                name = f"{prefix}{first}/"
                entries[name] = f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                facts = f"<Size>{len(body)}</Size><LastModified>{when}</LastModified>"
                entries[key] = (
                    f"<Contents><Key>{key}</Key>{facts}<ETag>{headers['etag']}</ETag></Contents>"
                )
        names = sorted(name for name in entries if name > query.get("continuation-token", ""))
        more = f"<NextContinuationToken>{names[49]}</NextContinuationToken>" if names[50:] else ""
        return f"<ListBucketResult>{''.join(map(entries.get, names[:50]))}{more}</ListBucketResult>"


class Proxy(_Server):
    """Forwards requests to the server on `port`, and lets a test meddle with them.

    `meddle(request, forward)` decides each answer. None closes the connection without one.
    """

    def __init__(self, port):
        self.port = port
        self.log = []
        """The method, the path and the status of each forwarded request."""
        self.local = threading.local()
        self.meddle = lambda request, forward: forward()
        super().__init__()
        self.variables = variables(self.server_port)

    def answer(self, request):
        def forward():
            if not hasattr(self.local, "connection"):
                self.local.connection = http.client.HTTPConnection("127.0.0.1", self.port)
            self.local.connection.request(
                request.command, request.path, request.body, request.headers
            )
            reply = self.local.connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            self.log.append((request.command, request.path, reply.status))
            return reply.status, headers, reply.read()

        return self.meddle(request, forward)

    @contextlib.contextmanager
    def meddling(self, how):
        """Use `how` as `meddle` while the block runs."""
        before = self.meddle
        self.meddle = how
        try:
            yield
        finally:
            self.meddle = before


@contextlib.contextmanager
def s3_server(folder):
    """Run a server that has the bucket `BUCKET`, with any data in `folder`. Gives its port."""
    if not shutil.which("weed"):
        with StandIn() as server:
            yield server.server_port
        return
    port = free_port()
    services = ("master", "volume", "filer")
    ports = [f"-{name}.port{kind}={free_port()}" for name in services for kind in ("", ".grpc")]
    options = (
        f"server -dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port={port} "
        f"-s3.port.grpc={free_port()} -s3.port.iceberg=0 -master.volumeSizeLimitMB=100 "
        "-volume.max=100 -master.telemetry=false"
    )
    with (folder / "weed.log").open("w") as log:
        command = ["weed", *options.split(), *ports]
        env = os.environ | variables(port)
        weed = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        eventually(lambda: _has_made_the_bucket(port), 90, 0.5)
        yield port
    finally:
        kill_tree(weed)


def arrow_client(port):
    """A PyArrow file system for the server on `port`."""
    from pyarrow.fs import S3FileSystem

    access = {"access_key": "tester", "secret_key": SECRET, "region": "us-east-1"}
    return S3FileSystem(
        **access, endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True
    )


def _has_made_the_bucket(port):
    with contextlib.suppress(OSError):
        http.client.HTTPConnection("127.0.0.1", port).connect()
        arrow_client(port).create_dir(BUCKET)
        arrow_client(port).open_output_stream(f"{BUCKET}/ready").close()
        return True
