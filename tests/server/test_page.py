"""The chat page, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.servers import serving

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def require_chromium():
    if CHROMIUM is None:
        give_up = pytest.fail if os.environ.get("UNPAD_REQUIRE_BROWSER") else pytest.skip
        give_up("chromium is not on the PATH")


def test_the_page_streams_ranks_answers_and_keeps_text_as_text(thinking):
    require_chromium()
    with serving(thinking.llm, api_key="k") as live, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page(http_credentials={"username": "", "password": "k"})
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda fault: faults.append(fault))

        def ask(text):
            page.fill("#message", text)
            with page.expect_response("**/completions"):
                page.press("#message", "Enter")
            page.wait_for_selector("#send:text-is('Send')")
            return page.locator(".reply").last

        page.goto(live.url)
        page.wait_for_selector("#model:text-is('tiny')")
        reply = ask("Hi")
        assert reply.locator(".text").inner_text() == "Yes!"
        assert reply.locator(".reasoning").text_content() == "Let me see"
        assert "tokens/s" in reply.locator(".speed").inner_text()

        def dictate(route):
            dictated = {"choices": [MARKUP, "a", "b"], "reasoning_effort": "none"}
            route.continue_(post_data=route.request.post_data_json | dictated)

        page.route("**/completions", dictate, times=1)
        page.fill("#best", "3")
        page.fill("#tokens", "40")
        reply = ask(MARKUP)
        scores = [float(text.split()[-1]) for text in reply.locator(".score").all_inner_texts()]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True)
        texts = reply.locator(".text").all_inner_texts()
        assert MARKUP in texts and page.locator("img, b").count() == 0

        reply.locator("input").last.check()
        assert "maximum context length" in ask("word " * 2000).inner_text()
        assert requests[-1].post_data_json["messages"][-2]["content"] == texts[-1]
        assert not faults and all(request.url.startswith(live.url) for request in requests)
        browser.close()


def test_the_page_completes_without_a_template_and_else_shows_a_command(translator, embedder):
    require_chromium()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page()
        page.goto(translator.url)
        page.wait_for_selector("#model:text-is('tiny')")
        page.fill("#message", "translate English to German: Good morning.")
        page.press("#message", "Enter")
        page.wait_for_selector(".speed:has-text('prompt of')")
        assert page.inner_text(".text") == "Guten Morgen." and page.is_hidden("#usage")
        page.goto(embedder.url)
        page.wait_for_selector("#usage")
        assert page.inner_text("#example").startswith(f"curl {embedder.url}/v1/embeddings -H")
        assert page.is_hidden("#form")
        browser.close()
