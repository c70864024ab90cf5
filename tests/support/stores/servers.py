"""S3 on loopback: SeaweedFS if `weed` is on the PATH, or a stand-in; and a faulty way there."""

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
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (answer := self.server.answer(self)):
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
    request_queue_size, block_on_close = 128, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *client):
        """It was killed."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class StandIn(_Server):
    """One bucket in memory, which lists 50 keys to a page."""

    def __init__(self):
        self.objects, self.uploads, self.lock = {}, {}, threading.Lock()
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
                keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
                gone = [f"<Deleted><Key>{own}</Key></Deleted>" for own in keys]
                self.objects = {k: v for k, v in self.objects.items() if k not in keys}
                return 200, {}, f"<DeleteResult>{''.join(gone)}</DeleteResult>".encode()
            if request.command == "PUT":
                return self._put(key, request.headers, request.body)
            if not key:
                return 200, {}, self._list(dict(parse_qsl(url.query))).encode()
            if key not in self.objects:
                return error(404, "NoSuchKey")
            headers, body, _ = self.objects[key]
            if not (wanted := re.match(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
                return 200, headers, body
            first, last = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
            return (
                206,
                headers | {"content-range": f"bytes {first}-{last}/{len(body)}"},
                body[first : last + 1],
            )

    def _upload(self, key, request, query):
        """One request of a multipart upload."""
        if "uploadId" not in query:
            self.uploads[name := os.urandom(8).hex()] = request.headers, {}
            return 200, {}, f"<Result><UploadId>{name}</UploadId></Result>".encode()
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

    def _put(self, key, asked, body):
        etag = self.objects[key][0]["etag"] if key in self.objects else None
        if (asked["If-None-Match"] and etag) or asked.get("If-Match", etag) != etag:
            return error(412, "PreconditionFailed")
        headers = {name: value for name, value in asked.items() if name.startswith("x-amz-meta")}
        if source := asked["x-amz-copy-source"]:
            headers, body, _ = self.objects[unquote(source).strip("/").partition("/")[2]]
        etag = {"etag": f'"{hashlib.md5(body).hexdigest()}"'}
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.objects[key] = headers | etag | {"last-modified": formatdate(usegmt=True)}, body, when
        return 200, etag, b"<CopyObjectResult></CopyObjectResult>" if source else b""

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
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
    """`meddle(request, forward)` decides each answer. None closes the connection without one."""

    def __init__(self, port):
        self.port, self.log, self.local = port, [], threading.local()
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
        before, self.meddle = self.meddle, how
        try:
            yield
        finally:
            self.meddle = before


@contextlib.contextmanager
def s3_server(folder):
    """Gives its port."""
    if not shutil.which("weed"):
        with StandIn() as server:
            yield server.server_port
        return
    port, services = free_port(), ("master", "volume", "filer")
    ports = [f"-{name}.port{kind}={free_port()}" for name in services for kind in ("", ".grpc")]
    options = (
        f"server -dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port={port} "
        f"-s3.port.grpc={free_port()} -s3.port.iceberg=0 -master.volumeSizeLimitMB=100 "
        "-volume.max=100 -master.telemetry=false"
    )
    with (folder / "weed.log").open("w") as log:
        command, env = ["weed", *options.split(), *ports], os.environ | variables(port)
        weed = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        eventually(lambda: _has_made_the_bucket(port), 90, 0.5)
        yield port
    finally:
        kill_tree(weed)


def arrow_client(port):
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
