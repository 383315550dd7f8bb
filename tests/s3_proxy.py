"""Stands between aro and the tests' S3 server, and misbehaves on request."""

import http.client
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class FaultyS3(ThreadingHTTPServer):
    """`fault` is None or one of these:

    - "down" or "503";
    - "lost replies" loses the first reply to each exclusive write;
    - "ignores conditions" and "refuses conditions" treat If-None-Match as older servers do;
    - "refuses checksums" takes no checksum but Content-MD5;
    - "damages a body" changes the next upload.
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = urlsplit(target).netloc, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.faults_given, self.lost, self.forwarded = None, 0, set(), []
        self.bytes_fetched, self._tls = 0, None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def use_https(self, folder):
        """Returns its certificate."""
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        self._tls, self.url = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.url.replace("http", "https")
        self._tls.load_cert_chain(certificate, key)
        return certificate

    def get_request(self):
        connection, address = super().get_request()
        return self._tls.wrap_socket(connection, server_side=True) if self._tls else connection, address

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
        headers = " ".join(self.headers).lower()
        if proxy.fault == "refuses checksums" and ("x-amz-trailer" in headers or "x-amz-checksum" in headers):
            return self.refuse(400, "InvalidArgument")
        if proxy.fault == "refuses conditions" and "if-none-match" in headers:
            return self.refuse(501, "NotImplemented")
        if proxy.fault == "ignores conditions" and "if-none-match" in headers:
            return self.answer()  # The header is signed, so the request cannot be passed on without it.
        if proxy.fault == "damages a body" and body:
            proxy.fault, body = None, body[::-1]
        upstream = http.client.HTTPConnection(proxy.target)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        proxy.bytes_fetched += len(content)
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

    def refuse(self, status, code):
        self.close_connection = True
        self.answer(status, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())

    def answer(self, status=200, content=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_DELETE = relay

    def log_message(self, *arguments):
        pass
