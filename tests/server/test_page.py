"""The chat page, in Chromium: with real models, and with a server whose streams are scripted."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
from importlib.resources import files

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted_server import MODELS, scripted_server
from tests.support.servers import serving, until

# The headless shell opens no window for a tab, which saves a second a test.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CODE = 'def less(a, b):\n    return a < b and "<b>&amp;\'</b>"'
MARKDOWN = f"""\
# Title

Some **bold**, `code`, ~~old~~ &amp; a [link](https://example.test/a) to [setup.py][later].

3. three
4. four
   - inner

5. five

```python
{CODE}
```

| a | b |
|---|--:|
| 1 | 2 |

> quoted

[later]: https://example.test/b

Underlined
---

    indented

The end."""
PARAGRAPHS = "A line of the answer.\n\n" * 60


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        give_up = pytest.fail if os.environ.get("UNPAD_REQUIRE_BROWSER") else pytest.skip
        give_up("chromium is not on the PATH")
    expect.set_options(timeout=30_000)
    # Unlike 127.0.0.1, lan.test is no secure context: it stands for plain http on a LAN.
    flags = ["--disable-gpu", "--host-resolver-rules=MAP lan.test 127.0.0.1, MAP *.test ~NOTFOUND"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def context(browser):
    with browser.new_context(viewport=dict(width=1000, height=600)) as made:
        faults = []
        made.on("weberror", lambda fault: faults.append(fault.error))
        yield made
    assert not faults


@pytest.fixture(scope="module")
def scripted():
    with scripted_server() as server:
        yield server


class Tab:
    def __init__(self, context, url, streams=None):
        self.page, self.streams = context.new_page(), streams
        self.page.goto(url)
        self.page.wait_for_selector("#model:not(:empty), #key-dialog[open]")

    def see(self, selector):
        return expect(self.page.locator(selector))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def set(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            self.page.fill(f"#{name}", value)
        self.page.keyboard.press("Escape")

    def type(self, text, box="#message"):
        self.page.fill(box, text)
        self.page.press(box, "Enter")

    def request(self, action, *arguments):
        """The scripted stream that the action opens."""
        with self.page.expect_response("**/completions"):
            action(*arguments)
        return self.streams[-1]

    def ask(self, text):
        return self.request(self.type, text)

    def finish(self, stream, *arguments):
        stream.finish(*arguments)
        self.see("#stop").to_be_hidden()
        return [message["content"] for message in stream.body["messages"]]

    def chat(self, question, answer=""):
        """The contents of the messages that were sent."""
        return self.finish(self.ask(question), answer)

    def copied(self, button):
        # An earlier copy's toast would pass for this one's.
        self.page.evaluate("toast.replaceChildren()")
        self.button(button).click()
        self.see("#toast").to_have_text("Copied")
        self.page.fill("#message", "")
        self.page.press("#message", "Control+V")
        return self.page.input_value("#message")

    def stored(self):
        return self.page.evaluate(
            "import('/chat/history.js').then((kept) => kept.load(location.hash.slice(1)))"
        )

    def reload(self):
        self.stored()  # waits for the writes
        self.page.reload()
        self.page.wait_for_selector("#model:not(:empty), .notice")


@pytest.fixture
def open_tab(context, scripted):
    port, streams = scripted
    yield lambda url=f"http://lan.test:{port}/": Tab(context, url, streams)
    for stream in streams:
        stream.close()


@pytest.fixture
def tab(open_tab):
    return open_tab()


def picture(name="red.png", size=(8, 8), **options):
    Image.new("RGB", size, "red").save(
        data := io.BytesIO(), kind := name[-4:].strip("."), **options
    )
    return dict(name=name, mimeType=f"image/{kind}", buffer=data.getvalue())


def test_the_package_has_the_libraries_unmodified_with_their_licences():
    vendor = files("unpad.server.page") / "vendor"
    libraries = json.loads((vendor / "versions.json").read_text()).values()
    assert len(libraries) == 2
    for library in libraries:
        content = (vendor / library["file"]).read_bytes()
        assert hashlib.sha256(content).hexdigest() == library["sha256"]
        assert library["version"].encode() in content
        assert "Copyright" in (vendor / library["file"].replace(".js", ".LICENSE")).read_text()


def test_a_real_model_behind_a_key_reasons_ranks_answers_and_refuses(context, thinking):
    with serving(thinking.llm, api_key="ключ") as live:
        tab = Tab(context, live.url)
        page, bodies = tab.page, []
        page.on("request", lambda it: it.method == "POST" and bodies.append(it.post_data_json))
        tab.see("#key-help").to_contain_text("--api-key")
        tab.type("wrong", "#key")
        tab.see("#key-error").to_have_text("The server refused the API key.")
        tab.button("Cancel").click()
        tab.button("Enter the key").click()
        tab.type("ключ", "#key")
        tab.see("#model").to_have_text("tiny")
        tab.see(".notice").to_have_count(0)
        assert page.evaluate("localStorage.length") == 0  # it was not asked to remember the key
        page.reload()
        tab.see("#model").to_have_text("tiny")

        tab.type("Hi")
        tab.see(".speed").to_contain_text("tokens/s")
        tab.see(".text").to_have_text("Yes!")
        tab.see(".reasoning").to_be_hidden()
        page.click("summary")
        assert page.inner_text(".reasoning") == "Let me see"

        def dictate(route):
            dictated = {"choices": [MARKUP, "a", "b"], "reasoning_effort": "none"}
            route.continue_(post_data=route.request.post_data_json | dictated)

        page.route("**/completions", dictate, times=1)
        tab.set(best="3", tokens="40")
        tab.type(MARKUP)
        tab.see(".ranked .speed").to_contain_text("tokens in")
        scores = [float(it.split()[-1]) for it in page.locator(".ranked .score").all_inner_texts()]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True)
        texts = page.locator(".ranked .text").all_inner_texts()
        assert MARKUP in texts and page.locator("img, b").count() == 0

        page.get_by_role("radio", name="Answer 3").check()
        tab.type("word " * 2000)
        tab.see(".turn:last-child .error").to_contain_text("maximum context length")
        tab.see(".turn:last-child .error").to_be_in_viewport(ratio=1)
        assert bodies[-1]["messages"][-2]["content"] == texts[-1]
        expect(page.get_by_role("radio", name="Best answer")).to_be_disabled()


def test_the_page_completes_without_a_template_and_else_shows_a_command(
    context, translator, embedder
):
    tab = Tab(context, translator.url)
    tab.type("translate English to German: Good morning.")
    tab.see(".speed").to_contain_text("prompt of")
    assert tab.page.inner_text(".text") == "Guten Morgen." and tab.page.is_hidden("#usage")
    tab.page.goto(embedder.url)
    tab.see("#usage").to_be_visible()
    assert tab.page.inner_text("#example code").startswith(f"curl {embedder.url}/v1/embeddings -H")
    assert tab.page.is_hidden("#form")


@pytest.mark.parametrize("host", ["lan.test", "127.0.0.1"])
def test_markdown_is_formatted_and_code_and_answers_are_copied(context, open_tab, scripted, host):
    # As on a busy machine, so that "Copied" must wait for the clipboard.
    context.add_init_script("""
      const write = navigator.clipboard?.writeText.bind(navigator.clipboard);
      const pause = () => new Promise((resolve) => setTimeout(resolve, 150));
      if (write) navigator.clipboard.writeText = (text) => pause().then(() => write(text));""")
    tab = open_tab(f"http://{host}:{scripted[0]}/")
    assert tab.page.evaluate("Boolean(navigator.clipboard)") == (host == "127.0.0.1")
    tab.chat("Hi", MARKDOWN)
    expected = {
        "h1": "Title",
        "strong": "bold",
        "p > code": "code",
        "s": "old",
        "a[href='https://example.test/b'][rel~=noreferrer]": "setup.py",
        "ol[start='3'] ul": "inner",
        ".hljs-keyword:first-child": "def",
        "td[style*=right]": "2",
        "blockquote": "quoted",
    }
    assert {it: tab.page.inner_text(f".text {it}") for it in expected} == expected
    assert "old & a link" in tab.page.inner_text(".text")
    tab.page.locator(".code").last.evaluate("(block) => block.remove()")
    assert tab.copied("Copy the code") == CODE
    assert tab.copied("Copy the answer") == MARKDOWN


def test_model_text_never_becomes_html_or_a_request(tab):
    page, requests = tab.page, []
    page.on("request", lambda request: requests.append(request.url))
    text = f"""{MARKUP}\n\n<script>document.title=1</script>\n\n<a href="//far.test">a</a>
![far](http://far.test/a.png) ![near](/health) ![](data:image/png;base64,AAAA)
[a](javascript:alert(1)) [b](JaVa&#x53;cript:alert(1)) [c](/v1/models) <data:text/html,a>
```"><img/src=x>\n{MARKUP}\n```\n```html\n{MARKUP}\n```\n```constructor\na\n```"""
    stream = tab.ask(MARKUP)
    stream.write(text, "reasoning_content")
    tab.see("summary").to_contain_text("Thinking")
    tab.finish(stream, text)
    assert page.locator("body :is(img, b, script)").count() == 0
    assert all("/v1/" in url for url in requests)
    links = page.locator(".text a").evaluate_all("(all) => all.map((it) => it.href)")
    assert links == ["http://far.test/a.png"]
    assert page.inner_text(".text").count(MARKUP) == 3 and page.title() == f"{MARKUP} · unpad"

    # The policy holds even if a script of the page should slip.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    blocked = """new Promise((resolve) => {
      addEventListener("securitypolicyviolation", (event) =>
        event.effectiveDirective === "img-src" && resolve(event.blockedURI));
      new Image().src = "/health";
    })"""
    assert page.evaluate(blocked).endswith("/health")


def test_markdown_that_arrives_in_pieces_ends_as_if_it_came_whole(tab):
    faults = tab.page.evaluate(
        """async (sample) => {
          const { MarkdownView } = await import("/chat/markdown.js");
          let seed = 1;
          const below = (n) => (seed = (seed * 48271) % 2147483647) % n;
          const lines = [...sample.split("\\n"), "", "", "- a", "===", "~~~", "a\\r"];
          const faults = [];
          for (let round = 0; round < 150; round++) {
            const shuffled = Array.from({ length: 25 }, () => lines[below(lines.length)]);
            const text = round ? shuffled.join("\\n") : sample;
            const [grown, whole] = [0, 1].map(() => new MarkdownView(document.createElement("p")));
            for (let end = 0; end < text.length; end += 1 + below(8)) {
              grown.show(text.slice(0, end), true);
            }
            grown.show(text, false);
            whole.show(text, false);
            if (!grown.root.isEqualNode(whole.root)) faults.push(text);
          }
          return faults;
        }""",
        MARKDOWN,
    )
    assert faults == []


def test_a_growing_answer_leaves_the_reader_in_peace_until_it_fails(tab):
    page, stream = tab.page, tab.ask("Hi")
    stream.write(PARAGRAPHS + "One.")
    tab.see(".text p:text-is('One.')").to_be_in_viewport()
    select = "({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, 3)"
    page.locator(".text p").last.evaluate(select)
    page.evaluate("scroller.scrollTop = 200")
    tab.see("#latest").to_be_visible()
    stream.write(" More.\n\n" + PARAGRAPHS + "Two.\n\n")
    tab.see(".text p:last-child").to_have_text("Two.")
    assert page.evaluate("[scroller.scrollTop, String(getSelection())]") == [200, "One"]

    tab.button("Go to the latest message").click()
    stream.write(PARAGRAPHS + "Three.")
    tab.see(".text p:text-is('Three.')").to_be_in_viewport()
    page.evaluate("scroller.scrollTop = 0")
    tab.see("#latest").to_be_visible()
    stream.send(dict(error=dict(message="the engine failed")))
    tab.see(".reply .error").to_have_text("the engine failed")
    tab.see(".reply .error").to_be_in_viewport(ratio=1)


def test_an_update_costs_no_more_as_the_answer_grows(tab):
    elements = tab.page.evaluate(
        """async (sample) => {
          const { MarkdownView } = await import("/chat/markdown.js");
          const view = new MarkdownView(document.createElement("p"));
          const create = document.createElement.bind(document);
          let made = 0;
          document.createElement = (tag) => (made++, create(tag));
          return [1, 100].map((copies) => {
            view.show(sample.repeat(copies), true);
            made = 0;
            view.show(sample.repeat(copies) + "More", true);
            return made;
          });
        }""",
        MARKDOWN + "\n\n",
    )
    assert 0 < elements[0] == elements[1]


def test_stop_always_works_and_a_stopped_question_is_kept(tab):
    page = tab.page
    page.fill("#message", "One")
    tab.request(page.dblclick, "#send")
    page.click("#send", force=True)
    tab.set(temperature="9")  # whose Escape closes the form, and stops nothing
    tab.see(".speed").to_have_text("Working…")
    page.dblclick("#stop")
    tab.see(".note").to_contain_text("Stopped before the answer began. The question will go with")

    tab.type("Two")
    tab.see("#temperature").to_be_focused()
    assert page.input_value("#message") == "Two" and page.locator(".turn").count() == 1
    tab.type("0.5", "#temperature")
    stream = tab.request(page.click, "#send")
    assert stream.body["messages"] == [dict(role="user", content="One\n\nTwo")]
    assert stream.body["temperature"] == 0.5
    stream.write("Half")
    tab.see(".text").to_have_text("Half")
    page.keyboard.press("Escape")
    tab.see(".turn:last-child .note").to_have_text("Stopped.")
    assert tab.finish(tab.ask("Three"), "Lo", "length") == ["One\n\nTwo", "Half", "Three"]
    tab.see(".turn:last-child .note").to_contain_text("Cut short")


def test_a_lost_server_is_named_and_the_question_can_be_asked_again(tab):
    page, error = tab.page, tab.see(".turn:last-child .error")
    page.route("**/completions", lambda route: route.abort("connectionrefused"), times=1)
    tab.type("One")
    error.to_contain_text(re.compile(r"Cannot reach the server at lan.test:\d+\. Check that"))
    page.route("**/completions", lambda route: route.fulfill(status=502, body="<html>"), times=1)
    tab.button("Try again").click()
    error.to_contain_text("status 502")
    tab.see(".note").to_contain_text("left out of the conversation")
    tab.see(".versions").to_be_hidden()

    stream = tab.ask("Two")
    stream.write("Half")
    tab.see(".text").to_have_text("Half")
    stream.close(abruptly=True)
    error.to_contain_text("was lost before the answer ended")
    assert tab.finish(tab.request(tab.button("Try again").click), "Whole") == ["Two"]
    error.to_be_hidden()

    page.route("**/models", lambda route: route.abort("connectionrefused"))
    tab.reload()
    tab.see(".notice").to_contain_text("Cannot reach the server")
    tab.see(".text").to_have_text("Whole")
    page.unroute("**/models")
    page.click(".notice button:text('Try again')")
    tab.see("#model").to_have_text(MODELS[1]["id"])


def test_editing_and_regenerating_keep_the_earlier_versions(tab):
    page = tab.page
    tab.set(system="Be brief.")
    tab.chat("One", "A")
    tab.chat("Two", "B")
    assert tab.finish(tab.request(tab.button("Regenerate").click), "C")[1:] == ["One", "A", "Two"]
    tab.see(".text").to_have_text(["A", "C"])

    page.get_by_role("button", name="Edit the question").first.click()
    assert page.input_value("#log textarea:focus") == "One"
    edited = tab.request(tab.type, "Uno", "#log textarea:focus")
    assert tab.finish(edited, "D") == ["Be brief.", "Uno"]
    tab.reload()
    tab.see(".user, .text, .versions .hint").to_have_text(["Uno", "D", "2 / 2"])
    tab.button("Previous version").click()
    tab.see(".text").to_have_text(["A", "C"])
    tab.button("Previous version").click()
    assert tab.chat("Three") == ["Be brief.", "One", "A", "Two", "B", "Three"]


def test_conversations_outlive_reloads_and_are_shared_by_tabs(tab, open_tab):
    page = tab.page
    slow = tab.ask("One")
    tab.button("New chat").click()
    assert tab.chat("Two", "B") == ["Two"]
    slow.finish("A")
    page.get_by_role("link", name="One").click()
    tab.see(".text").to_have_text("A")
    page.fill("#message", "Not yet sent")
    tab.reload()
    tab.see(".user, .text").to_have_text(["One", "A"])
    tab.see("#conversations a").to_have_text(["Two", "One"])
    assert page.input_value("#message") == "Not yet sent"

    other = open_tab(page.url)
    assert other.chat("Three", "C") == ["One", "A", "Three"]
    tab.see(".text").to_have_text(["A", "C"])

    # Both tabs write at once: neither loses its answer.
    first = tab.ask("Four")
    other.see(".turn:last-child .note").to_contain_text("another tab is still writing")
    other.chat("Five", "E")
    other.stored()
    tab.finish(first, "D")
    tab.see("#conversations a").to_have_text(["One", "Copy: One", "Two"])
    tab.reload()
    tab.see(".text").to_have_text(["A", "C", "D"])
    other.see(".text").to_have_text(["A", "C", "E"])

    page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete One").click()
    other.see("#conversations a").to_have_text(["Copy: One", "Two"])
    other.see(".turn").to_have_count(0)


def test_a_reload_keeps_an_answer_in_part(tab):
    tab.ask("One").write("Half")
    until(lambda: tab.stored()["turns"][0]["reply"]["answers"])
    tab.reload()
    tab.see(".note").to_contain_text("Unfinished")
    assert tab.chat("Two") == ["One", "Half", "Two"]


def test_a_restarted_server_is_noticed_whichever_answer_comes_last(tab):
    shown = tab.page.evaluate(
        """async ([before, after]) => {
          const { refreshModels } = await import("/chat/models.js");
          const answers = [];
          window.fetch = () => new Promise((resolve) => answers.push(resolve));
          const early = refreshModels();
          dispatchEvent(new Event("focus"));
          answers[1](Response.json({ data: after }));
          while (model.textContent !== after[0].id) await new Promise(setTimeout);
          answers[0](Response.json({ data: before }));
          await early;
          return model.textContent;
        }""",
        [MODELS[:2], MODELS[2:]],
    )
    assert shown == "writer"


def test_format_1_is_read_and_a_newer_one_is_left_alone(tab):
    reply = dict(model="writer", state="done", chosen=0, answers=[dict(text="A", reasoning="R")])
    turn = dict(id=0, parent=None, question=dict(text="One", pictures=[]), reply=reply)
    old = dict(version=1, id="old", revision=1, title="Old", updated=1, turns=[turn], last=0)
    new = dict(version=2, id="new", revision=1, title="New", updated=2)
    for record in (old, new):
        tab.page.evaluate("(it) => import('/chat/database.js').then((db) => db.put(it))", record)
    tab.page.reload()
    tab.page.get_by_role("link", name="Old").click()
    tab.see("#model").to_have_text("writer")
    assert tab.ask("Two").body["messages"][1] == dict(
        role="assistant", content="A", reasoning_content="R"
    )
    tab.page.get_by_role("link", name="New").click()
    tab.see(".notice").to_contain_text("a newer version of unpad saved it")


def test_full_storage_is_reported_and_costs_nothing_once_there_is_room(context, open_tab, scripted):
    origin = f"http://127.0.0.1:{scripted[0]}"
    devtools = context.new_cdp_session(context.new_page())
    devtools.send("Storage.overrideQuotaForOrigin", dict(origin=origin, quotaSize=1))
    tab = open_tab(origin)
    tab.chat("One", "A")
    tab.see(".notice").to_contain_text(re.compile("is not saved.* storage is full"))
    tab.button("New chat").click()
    tab.page.get_by_role("link", name="One").click()
    tab.see(".text").to_have_text("A")
    devtools.send("Storage.overrideQuotaForOrigin", dict(origin=origin))
    tab.chat("Two", "B")
    tab.see(".notice").to_have_count(0)
    tab.reload()
    tab.see(".text").to_have_text(["A", "B"])


def test_the_page_chats_where_storage_is_blocked(context, open_tab):
    context.add_init_script("""
      for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
        const get = () => { throw new DOMException("", "SecurityError"); };
        Object.defineProperty(window, name, { get });
      }""")
    tab = open_tab()
    tab.see(".notice").to_contain_text("storage is blocked")
    tab.chat("One", "A")
    assert tab.chat("Two") == ["One", "A", "Two"]


def test_pictures_are_attached_in_three_ways_kept_and_sent_to_models_that_see(tab):
    page, small, thumbnails = tab.page, picture(), tab.see("#form img")
    turned = Image.Exif()
    turned[0x0112] = 6  # a photo taken upright
    with page.expect_file_chooser() as chooser:
        tab.button("Attach a picture").click()
    broken = small | dict(name="broken.png", buffer=b"not a picture")
    chooser.value.set_files([small, broken, picture("photo.jpeg", (2560, 1280), exif=turned)])
    thumbnails.to_have_count(2)
    tab.see(".notice").to_contain_text("broken.png is not a picture")
    hand_over = """(box, [type, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
      const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
      return box.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
    }"""
    assert not page.locator("#message").evaluate(hand_over, ["paste", list(small["buffer"])])
    assert not page.locator("#scroller").evaluate(hand_over, ["drop", list(small["buffer"])])
    thumbnails.to_have_count(4)
    tab.button("Remove paste.png").click()

    ((first, photo, dropped, text),) = tab.chat("What is this?", "Red")
    url = "data:image/png;base64," + base64.b64encode(small["buffer"]).decode()
    assert first == dropped == dict(type="image_url", image_url=dict(url=url))
    assert text == dict(type="text", text="What is this?")
    scaled = base64.b64decode(photo["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(scaled)).size == (1024, 2048)
    thumbnails.to_have_count(0)

    tab.reload()
    tab.see(".question img").to_have_count(3)
    assert tab.chat("Sure?", "Yes")[0] == [first, photo, dropped, text]
    page.get_by_label("Model").select_option("writer")
    assert tab.chat("And you?", "No")[0] == "What is this?"
    assert tab.streams[-1].body["model"] == "writer"
    tab.see(".turn:last-child .note").to_contain_text("writer does not take pictures")
    tab.button("Attach a picture").click(force=True)
    tab.see(".notice").to_contain_text("writer does not take pictures")

    tab.button("New chat").click()
    page.get_by_label("Model").select_option("embedder")
    tab.see("#example").to_contain_text('"model":"embedder"')


def test_beams_show_where_they_differ_from_the_best(tab):
    stream = tab.ask("Hi")
    texts = ["The **Nile** is a river.", "The **Nile** is a long river.", "The Amur is a river."]
    for index, text in enumerate(texts):
        stream.write(text, index=index, score=-index / 4, finish_reason="stop")
    tab.finish(stream)
    tab.see(".score").to_have_text(["score 0.000", "score -0.250", "score -0.500"])
    tab.see(".answer mark").to_have_text(["long", "Amur"])
    tab.page.get_by_role("radio", name="Answer 2").check()
    tab.reload()
    expect(tab.page.get_by_role("radio", name="Answer 2")).to_be_checked()
    assert tab.copied("Copy the answer") == "The **Nile** is a long river."


def test_the_page_fits_a_phone_and_works_by_keyboard_with_an_input_method(context, tab):
    page = tab.page
    page.set_viewport_size(dict(width=320, height=600))
    tab.see("#message").to_be_focused()
    devtools = context.new_cdp_session(page)
    devtools.send("Input.imeSetComposition", dict(text="にほん", selectionStart=3, selectionEnd=3))
    devtools.send("Input.dispatchKeyEvent", dict(type="rawKeyDown", key="Enter"))
    page.keyboard.insert_text("日本")
    page.dispatch_event("#message", "keydown", dict(key="Enter", keyCode=229))  # as Safari does
    page.keyboard.press("Shift+Enter")
    page.keyboard.insert_text("w" * 200)
    wide = f"```\n{'w' * 200}\n```\n\n{'|wide' * 30}|\n{'|-' * 30}|"
    sent = tab.finish(tab.request(page.keyboard.press, "Enter"), wide)
    assert sent == ["日本\n" + "w" * 200] and page.text_content("#announcer") == wide

    overflowing = """[...document.querySelectorAll("html, header, .model, #model, #scroller")]
      .filter((it) => it.scrollWidth > it.clientWidth).length"""
    assert page.evaluate(overflowing) == 0
    for name in ("Conversations", "Settings", "New chat", "Send"):
        expect(tab.button(name)).to_be_in_viewport(ratio=1)
    tab.see("#model").to_be_in_viewport(ratio=1)

    tab.button("Conversations").press("Enter")
    tab.see("#conversations a").to_be_visible()
    controls = re.findall(
        r"- '?(?:button|textbox|combobox|link|img)\b(.*)", page.locator("body").aria_snapshot()
    )
    assert len(controls) > 10 and all(it.startswith(' "') for it in controls), controls
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    tab.see("#sidebar").to_be_hidden()
