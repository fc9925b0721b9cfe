"""The page in a real browser."""

import shutil

import pytest

from sockeye_like import load
from test.helpers.http_server import KEY
from test.helpers.raw_text import LINE, TRANSLATION

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.xdist_group("serving"), pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")]
FLAGS = ["--disable-quic", "--no-proxy-server", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


def test_a_sentence_a_file_and_the_microphone(server, speech_model):
    playwright = pytest.importorskip("playwright.sync_api")
    expect, addresses, errors = playwright.expect, [], []
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=BROWSER, args=FLAGS) as browser:
        page = browser.new_page()
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.address)
        expect(page.get_by_label("Languages")).to_have_text("English to German")
        markup = '<img src="x" onerror="document.title=1">'
        page.get_by_label("Text").fill(f"{LINE}\n{markup}")
        page.get_by_role("button", name="Translate").click()
        expect(page.locator("#translated")).to_have_text("Invalid API key.")
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Translate").click()
        expect(page.locator("#translated")).to_have_text(f"{TRANSLATION}\n{markup}")
        assert page.locator("img").count() == 0 and page.title() == "sockeye_like"

        path = speech_model.parent / "val" / "0.wav"
        page.get_by_label("Recording").set_input_files(path)
        page.get_by_role("button", name="Transcribe").click()
        expect(page.locator("#transcribed")).to_have_text(load(speech_model).transcribe([path])[0])
        page.get_by_role("button", name="Use the microphone").click()
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        page.wait_for_timeout(1000)
        with page.expect_response("**/transcriptions") as recorded:
            page.get_by_role("button", name="Stop").click()
        assert recorded.value.status == 200, recorded.value.text()
    assert not errors and all(address.startswith(server.address) for address in addresses)
