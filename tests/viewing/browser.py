"""Headless Chromium, driven over its DevTools protocol."""

import base64
import contextlib
import io
import itertools
import json
import os
import signal
import subprocess
import time

import numpy as np
from PIL import Image
from websockets.sync.client import connect

WIDTH, HEIGHT = 640, 420
_FLAGS = (
    "--headless --disable-gpu --enable-unsafe-swiftshader --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --remote-debugging-port=0"
)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Tab:
    def __init__(self, socket):
        self._socket, self._ids, self._session, self.events = socket, itertools.count(), {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=WIDTH, height=HEIGHT, deviceScaleFactor=1, mobile=False)

    def call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params, **self._session}))
        while (message := json.loads(self._socket.recv(timeout=120))).get("id") != number:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def evaluate(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def drag(self, start, end):
        for kind, (x, y) in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", buttons=1, clickCount=1)

    def click(self, selector, across=0.5):
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        point = box["x"] + across * box["width"], box["y"] + box["height"] / 2
        self.drag(point, point)

    def screenshot(self):
        data = self.call("Page.captureScreenshot", optimizeForSpeed=True)["data"]
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"))


@contextlib.contextmanager
def open_tab(chromium, profile):
    # Chromium refuses to start its sandbox as root.
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([chromium, *flags, "about:blank"], start_new_session=True, **quiet) as process:
        try:
            address = profile / "DevToolsActivePort"
            port, path = wait_for(lambda: address.exists() and address.read_text().split())
            with connect(f"ws://127.0.0.1:{port}{path}", max_size=None, proxy=None, ping_interval=None) as socket:
                yield Tab(socket)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
