"""Every view, in real Chromium. An error in the console, or a request to another host, fails the test."""

import json
import re
import shutil

import pytest

from support.web import SCRIPT, episodes, web
from tooltune.rollout.episode_files import RowWriter

playwright = pytest.importorskip("playwright.sync_api", reason="the page is tested with the playwright package")
expect = playwright.expect
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(runs):
    """After `runs`, since Playwright keeps an event loop running in this thread."""
    if not (found := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=90_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(90_000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and "401" not in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
        assert faults == []


@pytest.fixture(scope="module")
def client(runs, obedient, tmp_path_factory):
    with web(runs, tmp_path_factory.mktemp("playground"), agents=[obedient]) as client:
        yield client


def test_curves_overlay_the_stages_and_follow_training(page, runs, tmp_path):
    copy = shutil.copytree(runs / "all", tmp_path / "runs/all")
    with web(copy.parent, tmp_path / "playground") as client:
        page.goto(client.page)
        success, loss = (
            page.get_by_role("img", name=f"{name} by step", exact=True) for name in ("Held-out success", "Loss")
        )
        expect(success.locator("circle")).to_have_count(3)
        expect(loss.locator("circle")).to_have_count(4)
        loss.hover(position={"x": 50, "y": 50})
        expect(page.locator(".tip:visible")).to_contain_text("all/sft, step 1")
        with RowWriter(copy / "grpo/metrics.jsonl") as metrics:
            metrics.write({"step": 3, "loss": 0.5})
            metrics.write({"step": 4, "loss": float("nan")})
        expect(loss.locator("circle")).to_have_count(5)
        expect(page.locator(".warning")).to_have_text("all/grpo: loss was NaN at step 4.")
        page.get_by_label("Add a chart").select_option("grad_norm")
        expect(page.get_by_role("img", name="grad_norm by step")).to_be_visible()
        page.get_by_role("checkbox", name="all/sft").click()
        expect(loss.locator("circle")).to_have_count(3)
        page.get_by_role("checkbox", name="all pipeline").click()
        expect(loss.locator("circle")).to_have_count(5)
        page.goto("about:blank")


def test_episodes_are_filtered_grouped_and_compared(page, client):
    page.goto(f"{client.page}#/episodes?run=all/grpo")
    expect(page.locator(".item")).to_have_count(18)
    page.get_by_label("Source").select_option("train")
    page.get_by_label("Highest step").fill("1")
    expect(page.locator(".item")).to_have_count(8)
    page.locator(".item").first.click()
    page.get_by_role("tab", name="Group").click()
    task = episodes(client, "all/grpo", source="train", max_step=1)["episodes"][0]["task_id"]
    group = episodes(client, "all/grpo", source="train", max_step=1, task=task, order="highest_reward")["episodes"]
    expect(page.locator(".advantage b")).to_have_count(4)
    shown = list(map(float, page.locator(".advantage b").all_inner_texts()))
    assert shown == pytest.approx([one["advantage"] for one in group], abs=0.005) and any(shown)

    page.goto(f"{client.page}#/episodes?run=all/grpo&source=eval-success&tab=task")
    expect(page.get_by_label("Before").locator(":checked")).to_contain_text("all/sft · eval-success · step 0")
    expect(page.get_by_label("After").locator(":checked")).to_contain_text("all/grpo · eval-success · step 2")
    page.get_by_label("Text").fill("no episode says this")
    expect(page.get_by_text("No episode matches")).to_be_visible()


def test_markup_is_text_and_rollbacks_and_sub_agents_are_in_place(page, client):
    page.goto(f"{client.page}#/episodes?run=harness")
    expect(page.locator(".reader h1")).to_have_text(SCRIPT)
    kinds = [turn.get_attribute("class") for turn in page.locator(".reader .turn").all()]
    assert [kind.split()[1] for kind in kinds[-6:]] == ["user", "withdrawn", "assistant", "side", "result", "assistant"]
    page.locator(".side summary").click()
    for selector in (".side .call pre", ".side .result pre", ".assistant .prose", ".item .answer"):
        expect(page.locator(selector).last).to_contain_text(SCRIPT)
    assert page.locator("main script, main img").count() == 0
    assert page.title() != "ran"


def test_data_shows_problems_and_trained_tokens(page, runs, tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": SCRIPT}]}
    (file := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n{{broken\n")
    with web(runs, tmp_path / "playground", data=[str(file)]) as client:
        page.goto(f"{client.page}#/data")
        expect(page.locator(".tokens mark")).to_contain_text(SCRIPT)
        expect(page.locator(".tokens mark")).not_to_contain_text("Hi.")
        page.get_by_role("tab", name="Conversation").click()
        expect(page.locator(".user .prose")).to_have_text("Hi.")
        page.get_by_label("Rows").select_option("unreadable")
        expect(page.locator(".reader h1")).to_have_text("Row 2")
        expect(page.locator(".reader .warning")).to_contain_text("JSON")


def test_the_playground_takes_a_file_cancels_and_saves(page, client, obedient):
    page.goto(f"{client.page}#/playground")
    page.get_by_label("Agent").select_option(obedient)
    page.locator("[type=file]").set_input_files({"name": "n.txt", "mimeType": "text/plain", "buffer": SCRIPT.encode()})
    page.get_by_label("Message").fill("print(open('n.txt').read())")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".assistant .prose")).to_have_text(f"It gave {SCRIPT}")
    expect(page.get_by_role("button", name="Save as trajectory")).to_be_enabled()
    page.get_by_label("Message").fill("wait")
    page.keyboard.press("Enter")
    expect(page.locator(".call .name")).to_have_text(["python", "wait"])
    expect(page.get_by_label("Message")).to_have_value("")
    page.reload()
    expect(page.locator(".call .name")).to_have_text(["python", "wait"])
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".warning")).to_contain_text("cancelled")
    page.get_by_role("button", name="Save as trajectory").click()
    with open(page.locator(".saved code").inner_text()) as saved:  # noqa: PTH123
        assert [one["role"] for one in json.load(saved)["messages"]] == ["user", "assistant", "tool", "assistant"]
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("aside .item")).to_have_count(0)


def test_the_playground_plays_a_trained_adapter(page, client):
    page.goto(f"{client.page}#/playground")
    page.get_by_label("Agent").select_option("all/grpo")
    page.get_by_label("Adapter").select_option("all/sft/adapter")
    page.get_by_label("Message").fill("Say something.")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    expect(page.locator(".chat > header .badge")).to_have_text("all/sft/adapter")


def test_the_page_asks_for_the_key_and_documents_the_api(page, runs, tmp_path):
    with web(runs, tmp_path, key="sesame") as client:
        page.goto(f"{client.page}#/api")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("missing or wrong")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        page.get_by_text("/api/episodes", exact=True).click()
        expect(page.get_by_role("cell", name=re.compile("^min_reward$"))).to_be_visible()


def test_a_narrow_screen_needs_no_sideways_scrolling(page, client):
    page.set_viewport_size({"width": 380, "height": 700})
    views = {
        "runs": ".plot svg",
        "data": ".item",
        "playground": ".thread .empty",
        "api": ".card",
        "episodes?run=harness": ".item",
    }
    for view, drawn in views.items():
        page.goto(f"{client.page}#/{view}")
        expect(page.locator(drawn).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, view
    page.locator(".item").click()
    expect(page.locator(".withdrawn")).to_be_visible()
    page.get_by_role("button", name="Back to the list").click()
    expect(page.locator(".item")).to_be_visible()
