"""Downloads a 1 GB file from a server on loopback, by turns with `fetch` and with curl."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

SIZE, ROUNDS = 2**30, 7

FETCH = """
import json, re, sys, time
from lightning_resilience import fetch
kilobytes = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before, start = kilobytes("VmRSS"), time.perf_counter()
path = fetch(sys.argv[1])
seconds, growth = time.perf_counter() - start, kilobytes("VmHWM") - before
print(json.dumps([seconds, growth / 1024, path.stat().st_size]))
"""


def serve(source):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(SIZE))
            self.end_headers()
            with source.open("rb") as file:
                self.connection.sendfile(file)

        def log_message(self, *_):
            pass

    server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}/file.bin"


def with_fetch(url):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"LIGHTNING_RESILIENCE_CACHE": cache}
        result = subprocess.run([sys.executable, "-c", FETCH, url], env=env, check=True, capture_output=True)
    seconds, megabytes, size = json.loads(result.stdout)
    assert size == SIZE
    return seconds, megabytes


def with_curl(url):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(["curl", "--silent", "--fail", "--output", Path(folder, "file"), url], check=True)
        return time.perf_counter() - start


def main():
    with tempfile.NamedTemporaryFile() as source:
        for _ in range(SIZE // 2**24):
            source.write(os.urandom(2**24))
        source.flush()
        os.fsync(source.fileno())
        url = serve(Path(source.name))
        rounds = [(*with_fetch(url), with_curl(url)) for _ in range(ROUNDS)]
    ratios = [curl / ours for ours, _, curl in rounds]
    print(
        f"`fetch` runs at {statistics.median(ratios):.2f} x curl's speed ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"which is {SIZE / 1e9 / statistics.median(curl for *_, curl in rounds):.1f} GB/s, "
        f"and adds at most {max(megabytes for _, megabytes, _ in rounds):.0f} MB of memory."
    )


if __name__ == "__main__":
    main()
