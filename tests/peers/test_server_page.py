"""The server's chat page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import random_model, scripted_model, serving

QUESTION = "<b>Bold</b> & <script>document.title = 'ran'</script>"
ANSWER = "<img src=x onerror=\"document.title = 'ran'\">\n  € 5 &amp; ☂"
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """It can resolve no name, so it reaches nothing but the test's server."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "run scripts/install-packages.sh browser"
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags, timeout=PATIENCE_MS)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 800, "height": 500}) as page:
        page.set_default_timeout(PATIENCE_MS)
        yield page


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_text_stays_text_behind_a_key(page, tmp_path):
    folder = scripted_model(tmp_path, "qwen3", f"<think>\n<i>Hm</i>\n</think>\n\n{ANSWER}")
    complaints = []
    page.on("pageerror", complaints.append)
    page.on("console", lambda note: "401" in note.text or complaints.append(note.text))
    with serving(folder, "--api-key", "secret") as server:
        page.goto(server.url)
        for key, problem in ("wrong", "missing or wrong"), ("secret", ""):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
            expect(page.locator("#problem")).to_contain_text(problem)
        say(page, QUESTION)
        expect(page.locator(".assistant div")).to_have_text(ANSWER)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        with page.expect_request("**/chat/completions") as second:
            say(page, "More")
        expect(page.locator(".assistant div")).to_have_text([ANSWER, ANSWER])
        page.screenshot(path=tmp_path / "page.png")

    assert [x["content"] for x in second.value.post_data_json["messages"]] == [
        QUESTION,
        ANSWER,
        "More",
    ]
    assert page.locator(".user").first.text_content() == QUESTION
    assert page.locator("details").first.text_content() == "Reasoning<i>Hm</i>"
    assert page.locator("main :is(b, i, img, script)").count() == 0
    assert (page.title(), complaints) == ("Pliant", [])
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_stopping_a_reply_and_a_refusal(page, tmp_path):
    folder = random_model(tmp_path).folder
    (folder / "generation_config.json").write_text('{"eos_token_id": []}')
    config = folder / "config.json"
    config.write_text(config.read_text().replace("4096", "100000000"))
    with serving(folder, "--max-body", "1K") as server:
        page.goto(server.url)
        say(page, "a" * 2000)
        expect(page.get_by_role("alert")).to_contain_text("--max-body")
        expect(page.get_by_label("Message")).to_have_value("a" * 2000)
        say(page, "Go on for ever")
        expect(page.locator(".assistant div")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
    assert server.summary["records"] == 0  # it could drain only because the reply was cancelled
