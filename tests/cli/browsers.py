"""Chromium and Firefox behind one small interface, for `test_site.py`.

Playwright drives only its own build of Firefox, so the system's is driven through WebDriver BiDi.
"""

import json
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import websocket
from playwright.sync_api import sync_playwright

TIMEOUT = 120  # seconds


class Chromium:
    def __init__(self, page):
        self.page, self.errors, self.requests = page, [], []
        page.set_default_timeout(1000 * TIMEOUT)
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("request", lambda request: self.requests.append(request.url))

    def open_url(self, url):
        self.page.goto(url)

    def set_viewport(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def download_file(self, selector):
        """Click `selector`, and return the content of the file that is saved."""
        with self.page.expect_download() as download:
            self.page.locator(selector).first.dispatch_event("click")
        return download.value.path().read_bytes()


class Firefox:
    def __init__(self, socket):
        self.socket, self.errors, self.requests, self.downloads = socket, [], [], []
        self.send_command("session.new", capabilities={})
        self.context = self.send_command("browsingContext.create", type="tab")["context"]
        events = ["log.entryAdded", "network.beforeRequestSent", "browsingContext.downloadEnd"]
        self.send_command("session.subscribe", events=events, contexts=[self.context])

    def send_command(self, method, **parameters):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (message := self.receive_message())["type"] == "event":
            pass
        assert message["type"] == "success", message
        return message["result"]

    def receive_message(self):
        match message := json.loads(self.socket.recv()):
            case {"method": "log.entryAdded", "params": {"level": "error", "text": text}}:
                self.errors.append(text)
            case {"method": "network.beforeRequestSent", "params": {"request": {"url": url}}}:
                self.requests.append(url)
            case {"method": "browsingContext.downloadEnd", "params": parameters}:
                self.downloads.append(Path(parameters["filepath"]))
        return message

    def open_url(self, url):
        # A download can open in a new tab, and a tab in the background draws no frames.
        self.send_command("browsingContext.activate", context=self.context)
        self.send_command("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def set_viewport(self, width, height):
        viewport = {"width": width, "height": height}
        self.send_command("browsingContext.setViewport", context=self.context, viewport=viewport)

    def evaluate(self, expression):
        reply = self.send_command(
            "script.evaluate",
            expression=f"Promise.resolve(eval({json.dumps(expression)})).then(value => JSON.stringify(value ?? null))",
            target={"context": self.context},
            awaitPromise=True,
            userActivation=True,
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def download_file(self, selector):
        """Click `selector`, and return the content of the file that is saved."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")
        while not self.downloads:
            self.receive_message()
        return self.downloads.pop().read_bytes()


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not on the PATH")


@contextmanager
def launch_chromium():
    program = find_program("chromium", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield Chromium(browser.new_page(reduced_motion="reduce"))  # animations would double the time


@contextmanager
def launch_firefox():
    """Start Firefox with a new profile in the working directory, where it also saves its downloads."""
    program, profile = find_program("firefox", "firefox-esr"), Path("firefox-profile").resolve()
    profile.mkdir()
    preferences = {
        "ui.prefersReducedMotion": 1,
        "browser.download.folderList": 2,
        "browser.download.dir": str(profile),
        "browser.download.open_pdf_attachments_inline": False,
    }
    (profile / "user.js").write_text(
        "".join(
            f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()
        )
    )
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stdout if "BiDi listening" in line)
            with closing(
                websocket.create_connection(f"{address}/session", TIMEOUT, suppress_origin=True)
            ) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
            process.communicate()
