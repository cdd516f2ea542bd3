"""A real S3 server on loopback, and a proxy before it that counts bytes and drops connections."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import s3fs

HOST = "127.0.0.1"
KEY, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]  # conftest.py makes them up
WEED = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix) / "seaweedfs/bin")
_PORTS = ("master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc")
_PORTS += ("s3.port", "s3.port.grpc")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def client(port):
    options = {"endpoint_url": f"http://{HOST}:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, use_listings_cache=False, skip_instance_cache=True, **options)


@contextmanager
def server(folder):
    """Gives its port. It has the bucket 'runs'."""
    identity = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS))))
    words = [WEED, "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"]
    words += ["-master.peers=none", "-volume.max=100", "-master.volumeSizeLimitMB=1024", "-volume.preStopSeconds=0"]
    words += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    words += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log, subprocess.Popen(words, cwd=folder, stdout=log, stderr=log) as process:
        try:
            for _ in range(300):
                assert process.poll() is None, (folder / "log").read_text()[-2000:]
                with suppress(OSError), socket.create_connection((HOST, ports["s3.port"])):
                    break
                time.sleep(0.2)
            client(ports["s3.port"]).mkdir("runs")
            yield ports["s3.port"]
        finally:
            process.kill()


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.port = port
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.nbytes = {"up": 0, "down": 0}
        self.drops_every = None  # bytes, in either direction
        self.drops = 0
        self.stalls_after = None  # bytes that have gone up
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request, address):
        with socket.create_connection((HOST, self.port)) as upstream:
            down = threading.Thread(target=self._pass_on, args=(upstream, request, "down"), daemon=True)
            down.start()
            self._pass_on(request, upstream, "up")
            down.join()

    @property
    def is_stalled(self):
        return self.stalls_after is not None and self.nbytes["up"] > self.stalls_after

    def _pass_on(self, source, target, direction):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while content := source.recv(1 << 16):
                before = self.nbytes[direction]
                self.nbytes[direction] += len(content)
                if self.drops_every and before // self.drops_every != self.nbytes[direction] // self.drops_every:
                    self.drops += 1
                    break
                if self.is_stalled:
                    while self.is_stalled:
                        time.sleep(0.05)
                    break
                target.sendall(content)
        for each in (source, target):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
