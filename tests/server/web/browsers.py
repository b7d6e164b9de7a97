"""Chromium and Firefox through WebDriver, and nginx as a reverse proxy. Playwright cannot drive a stock Firefox."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import trustme
from selenium import webdriver
from selenium.common.exceptions import JavascriptException
from selenium.webdriver.common.actions.action_builder import ActionBuilder

from tests.daemons import wait_until

PREFIX = "/user/ada/proxy/7448"
DESKTOP, PHONE = (1320, 1000), (390, 700)

_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/error.log;
events {{}}
http {{
  access_log off; proxy_buffering off;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {folder}/site.pem; ssl_certificate_key {folder}/site.pem;
    location {prefix}/ {{ proxy_pass {upstream}/; }}
    location / {{ return 404; }}
  }}
}}
"""


@contextmanager
def behind_nginx(nginx, folder, upstream):
    """Yields the address under which nginx serves `upstream`, over TLS. It strips the prefix."""
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "site.pem")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
    (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, port=port, prefix=PREFIX, upstream=upstream))
    with subprocess.Popen([nginx, "-p", folder, "-e", folder / "error.log", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None, (folder / "error.log").read_text()
            yield f"https://127.0.0.1:{port}{PREFIX}"
        finally:
            process.kill()


@contextmanager
def running_browser(name, outside):
    if name == "firefox":
        options, service = webdriver.FirefoxOptions(), webdriver.FirefoxService(outside("geckodriver"))
        options.binary_location = outside("firefox-esr")
        flags = ["-headless"]
    else:
        options, service = webdriver.ChromeOptions(), webdriver.ChromeService(outside("chromedriver"))
        options.binary_location = outside("chromium")
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--disable-component-update"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in flags:
        options.add_argument(flag)
    options.accept_insecure_certs = options.enable_bidi = True
    start = webdriver.Firefox if name == "firefox" else webdriver.Chrome
    with start(options=options, service=service) as driver:
        yield Browser(driver)


class Browser:
    """Elements are given as CSS selectors."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url, size=DESKTOP):
        """Returns once the charts are drawn."""
        self.resize(size)
        self.driver.get(url)
        self.wait("!document.querySelector('.chart:not(:has(.xtick))') && !document.getElementById('pause').hidden")

    def resize(self, size):
        viewport = dict(zip(("width", "height"), size, strict=True))
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport=viewport)

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def wait(self, expression, *arguments):
        def attempt():
            with suppress(JavascriptException):  # what it reads is not there yet
                if value := self.evaluate(expression, *arguments):
                    return value
            time.sleep(0.1)
            return None

        return wait_until(attempt, what=f"{expression} {arguments}")

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(one => one.innerText.trim())", selector)

    def wait_for_text(self, selector, text):
        self.wait("document.querySelector(arguments[0]).textContent.includes(arguments[1])", selector, text)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, text):
        """On a link or a button."""
        element = self.driver.find_element("xpath", f"(//a | //button)[normalize-space() = '{text}']")
        self.evaluate("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def boxes(self, selector):
        """Of the visible elements, relative to the window."""
        found = "[...document.querySelectorAll(arguments[0])].map(one => one.getBoundingClientRect().toJSON())"
        return [box for box in self.evaluate(found, selector) if box["width"]]

    def mouse(self, chart):
        """Actions, and a function from shares of the chart's area to a place."""
        self.evaluate("document.getElementById(arguments[0]).scrollIntoView({block: 'center'})", chart)
        [area] = self.boxes(f"#{chart} .nsewdrag")
        actions = ActionBuilder(self.driver, duration=0)
        return actions, lambda x, y: (int(area["x"] + x * area["width"]), int(area["y"] + y * area["height"]))

    def drag(self, chart, start, end):
        actions, place = self.mouse(chart)
        middle = [(one + other) / 2 for one, other in zip(start, end, strict=True)]
        pointer = actions.pointer_action.move_to_location(*place(*start)).pointer_down()
        pointer.move_to_location(*place(*middle)).move_to_location(*place(*end)).pointer_up()
        actions.perform()
        self.wait(f"document.querySelector('#{chart} .zoomed')")

    def click_chart(self, chart, at, *, again_after=None):
        """Twice, if the seconds between the clicks are given."""
        actions, place = self.mouse(chart)
        x, y = place(*at)
        pointer = actions.pointer_action.move_to_location(x + 1, y).pause(0.2).move_to_location(x, y).pause(0.2).click()
        if again_after is not None:
            pointer.pause(again_after).click()
        actions.perform()
