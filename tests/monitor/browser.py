"""A real Chromium, driven through its DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
DESKTOP, PHONE = (1280, 800), (390, 844)
_ON_ITS_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'


class Browser:
    def __init__(self, profile):
        command = ["sh", "-c", _ON_ITS_PIPES, "sh", CHROMIUM, *FLAGS, f"--user-data-dir={profile}", "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._ids, self._unread, self._session = itertools.count(1), b"", {}
        self.complaints = []  # script errors, and breaches of the page's policy
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in "Runtime", "Log":
            self.call(f"{domain}.enable")

    def open(self, url, size=DESKTOP):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=size[0],
            height=size[1],
            deviceScaleFactor=1,
            mobile=size == PHONE,
        )
        self.call("Page.navigate", url=url)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self, **options):
        return base64.b64decode(self.call("Page.captureScreenshot", **options)["data"])

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read()).get("id") != request["id"]:
            is_logged = message.get("method") == "Log.entryAdded" and message["params"]["entry"]["source"] != "network"
            if is_logged or message.get("method") == "Runtime.exceptionThrown":
                self.complaints.append(message["params"])
        assert "result" in message, message
        return message["result"]

    def close(self):
        self._process.communicate()  # it ends with its pipe

    def _read(self):
        while b"\0" not in self._unread:
            self._unread += (data := self._process.stdout.read1())
            assert data, "Chromium has ended"
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
