"""Takes docs/screenshot.png: the first page of the demo's run. Needs Playwright's package, and chromium on PATH."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from collector.demo.job import RUN

PICTURE = Path(__file__).with_name("screenshot.png")
WIDTH = 1280
MARGIN = 14


def take(chromium: str, address: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.set_default_timeout(120_000)
        page.goto(address)
        if not page.locator(".finding", has_text="Straggler").count():
            sys.exit("the demo's straggler was not found; try again when the machine has less to do")
        for chart in ("step-time", "heat-map"):
            page.wait_for_selector(f"#{chart} .xtick", state="attached")
        last = page.locator("#goodput").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + MARGIN}
        page.screenshot(path=PICTURE, full_page=True, clip=clip)


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    command = [sys.executable, "-m", "collector", "demo", "--stay"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            browse = next(filter(None, (re.match(r"Browse (http://[^,\s]+)", line) for line in demo.stdout)), None)
            if not browse:
                sys.exit("the demo ended before it could be browsed")
            take(chromium, f"{browse[1]}/runs/{RUN}")
        finally:
            demo.terminate()
    print(f"wrote {PICTURE}, {PICTURE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
