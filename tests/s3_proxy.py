"""Stands between aro and the tests' S3 server, and misbehaves on request."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class FaultyS3(ThreadingHTTPServer):
    """`fault` is None, "down", "503" or "lost replies", which loses the first reply to each exclusive write."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = urlsplit(target).netloc, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.faults_given, self.lost, self.forwarded = None, 0, set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := proxy.fault in ("down", "503") and proxy.fault:
            proxy.faults_given += 1
            self.close_connection = True
            return self.send_error(503) if fault == "503" else None
        upstream = http.client.HTTPConnection(proxy.target)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        proxy.forwarded.append((self.command, self.path))
        if proxy.fault == "lost replies" and "If-None-Match" in self.headers and self.path not in proxy.lost:
            proxy.lost.add(self.path)
            self.close_connection = True
            return None
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", reply.getheader("Content-Length", str(len(content))))
        self.end_headers()
        return self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_DELETE = relay

    def log_message(self, *arguments):
        pass
