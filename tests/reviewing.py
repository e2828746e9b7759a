"""A review server in a process of its own, and a browser that uses it as a person would."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@contextlib.contextmanager
def serving(folder, *more):
    """Give the process and its address."""
    command = [sys.executable, "-m", "torchsal", "review", folder, *more]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def corrections(folder="out"):
    path = Path(folder, "corrections.jsonl")
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {line.pop("photo"): line for line in lines}


def start_browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    for flag in f"--headless --disable-gpu --window-size=1280,900 {quiet}".split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Page:
    """Places are the open photo's own pixels. Events go through the browser's input, as a device's do."""

    def __init__(self, browser):
        self.browser, self.send = browser, browser.execute_cdp_cmd

    def all(self, selector, expression="e.textContent"):
        return self.browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector
        )

    def text(self, selector):
        return self.all(selector)[0]

    def until(self, condition):
        from selenium.common import TimeoutException
        from selenium.webdriver.support.wait import WebDriverWait

        try:
            return WebDriverWait(self.browser, 20, 0.02).until(lambda _: condition())
        except TimeoutException:
            pytest.fail(f"timed out at {self.browser.current_url}, with {self.all('#name, #notice, #problem')}")

    def until_saved(self):
        self.until(lambda: self.text("#saving") == "✓ Saved")

    def until_open(self, name):
        self.until(lambda: self.text("#name") == name and self.all("#picture[href]"))

    def open(self, name):
        self.until(lambda: name in self.all(".card bdi"))
        self.browser.find_elements("css selector", ".card")[self.all(".card bdi").index(name)].click()
        self.until_open(name)

    def press(self, action):
        self.browser.find_element("css selector", f"[data-action={action}]").click()

    def keys(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def boxes(self):
        """Those of the outlines on the screen."""
        return self.all("#shapes path", "(b => [b.x, b.y, b.x + b.width, b.y + b.height])(e.getBBox())")

    def matrix(self):
        return self.all("#world", "(m => [m.a, m.e, m.f])(e.getScreenCTM())")[0]

    def place(self, x, y):
        scale, left, top = self.matrix()
        return {"x": left + (x + 0.5) * scale, "y": top + (y + 0.5) * scale}

    def mouse(self, start, end=None, button="left", shift=False, slip=0):
        first, last = self.place(*start), self.place(*end or start)
        last["x"] += slip
        for kind, place in ("Pressed", first), ("Moved", last), ("Released", last):
            fields = {"type": f"mouse{kind}", "button": button, "clickCount": 1, "modifiers": 8 * shift}
            self.send("Input.dispatchMouseEvent", fields | place)

    def wheel(self, about, across, down, control=False):
        before, fields = self.matrix(), {"deltaX": across, "deltaY": down, "modifiers": 2 * control}
        self.send("Input.dispatchMouseEvent", {"type": "mouseWheel"} | fields | self.place(*about))
        self.until(lambda: self.matrix() != before)

    def touch(self, *fingers):
        """Each finger goes from its first place to its last."""
        starts, ends = ([self.place(*finger[end]) for finger in fingers] for end in (0, -1))
        for kind, places in ("Start", starts), ("Move", ends), ("End", []):
            self.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": places})

    def as_phone(self):
        self.send(
            "Emulation.setDeviceMetricsOverride", {"width": 375, "height": 700, "deviceScaleFactor": 2, "mobile": True}
        )
        self.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
