"""Chromium, for testing the pages that the commands write."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from itertools import product
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

WIDTHS, SCHEMES = (390, 1280), ("light", "dark")
NO_OTHER_HOSTS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

FIND_FAULTS = """() => {
  document.querySelectorAll("details").forEach(each => each.open = true);
  const faults = [], root = document.documentElement;
  const add = (fault, element) => faults.push(`${fault}: ${element.outerHTML.slice(0, 150)}`);
  if (root.scrollWidth > root.clientWidth) faults.push(`the page is ${root.scrollWidth} px wide`);
  for (const element of document.body.querySelectorAll(":not(svg, svg *)")) {
    const style = getComputedStyle(element);
    const isWider = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    const isTaller = style.overflowY !== "visible" && element.scrollHeight > element.clientHeight + 1;
    if (isWider || isTaller) add("clipped", element);
  }
  for (const text of document.querySelectorAll("svg text")) {
    const inner = text.getBoundingClientRect(), outer = text.closest("svg").getBoundingClientRect();
    const beyond = [outer.left - inner.left, inner.right - outer.right, inner.bottom - outer.bottom];
    if (Math.max(...beyond, outer.top - inner.top) > 1) add("clipped", text);
  }
  for (const image of document.images) if (!image.naturalWidth) add("broken", image);
  return faults;
}"""


class Browser:
    """One Chromium, started at its first use. Without it a test skips there, so that use should come last.

    It has a thread of its own, since Playwright leaves an event loop running in the thread that it uses.
    """

    def __init__(self):
        self._thread, self._stack = ThreadPoolExecutor(1), ExitStack()

    @cached_property
    def _context(self):
        from playwright.sync_api import sync_playwright

        chromium = self._stack.enter_context(sync_playwright()).chromium
        return chromium.launch(executable_path=shutil.which("chromium"), args=[NO_OTHER_HOSTS]).new_context()

    def close(self):
        self._thread.submit(self._stack.close).result()
        self._thread.shutdown()

    def use(self, file, action):
        """Open the file and return `action(tab)`, where `tab` is Playwright's Page. An error or a request fails."""
        if not shutil.which("chromium"):
            pytest.skip("chromium is not on PATH; `source .ci/services` installs it")
        return self._thread.submit(self._use, Path(file).absolute().as_uri(), action).result()

    def _use(self, address, action):
        errors, requests = [], []
        with self._context.new_page() as tab:
            tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
            tab.on("pageerror", lambda error: errors.append(str(error)))
            tab.on("request", lambda request: requests.append(request.url))
            tab.goto(address)
            result = action(tab)
        assert not errors, errors
        assert all(each.startswith((address, "data:", "blob:")) for each in requests), requests
        return result

    def check(self, file):
        """The page's text, if nothing is clipped on a phone or a laptop, light or dark, and every link has a target."""

        def look(tab):
            for width, scheme in product(WIDTHS, SCHEMES):
                tab.set_viewport_size({"width": width, "height": 900})
                tab.emulate_media(color_scheme=scheme)
                faults = tab.evaluate(FIND_FAULTS)
                assert not faults, f"At {width} px, {scheme}: {faults[:5]}"
            return tab.inner_text("body"), tab.eval_on_selector_all("a", "links => links.map(link => link.href)")

        text, links = self.use(file, look)
        for link in links:
            parts = urlsplit(link)
            assert parts.scheme != "file" or Path(unquote(parts.path)).exists(), f"{link} leads nowhere"
        return text
