"""Serve a model that adapts: `python serve.py MODEL STATE.pt PORT`, then POST an image to it."""

import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import streamtta

model, state, port = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
adapter = streamtta.Adapter.load(state) if state.exists() else streamtta.Adapter(model)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            answer = adapter.step([self.rfile.read(int(self.headers.get("Content-Length", 0)))])
            reply = {"class": answer.classes.item(), "confidence": answer.confidence.item()}
        except streamtta.InputError as error:
            reply = {"error": str(error)}
        self.send_response(400 if "error" in reply else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


stop = threading.Event()
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: stop.set())
with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
    threading.Thread(target=server.serve_forever).start()
    print(f"Listening on port {server.server_port}", flush=True)
    while not stop.wait(60):  # A crash loses at most a minute of learning.
        adapter.save(state)
    server.shutdown()
adapter.save(state)
