import base64
import csv
import io

import pytest
from playwright.sync_api import expect, sync_playwright

import cbmtune

DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) {
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt())], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture
def page(chromium):
    """A tablet, held upright."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**chromium)
        page = browser.new_page(viewport={"width": 768, "height": 1024}, has_touch=True)
        page.set_default_timeout(60_000)
        yield page


def test_a_reader_reviews_corrects_exports_and_drops_images(study, model, serve, page):
    client, complaints = serve(model), []
    address, subjects = client.server.address, client.subjects()
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("Open the whole link")
    for event in ("console", "pageerror", "dialog"):
        page.on(event, complaints.append)
    own = (address, f"blob:{address}")
    page.on("request", lambda asked: asked.url.startswith(own) or complaints.append(asked))
    page.goto(client.server.link)

    def is_plain_and_fits():
        markup = page.locator("main :is(u, s, i, script, [onerror])").count()
        return not markup and page.evaluate("document.documentElement.scrollWidth") == 768

    names = page.locator(".card b")
    expect(names).to_have_text([subject["id"] for subject in subjects[:48]])
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 12)
    assert is_plain_and_fits() and client.token not in page.url
    page.get_by_label("Kept column").select_option("site")
    page.locator("#cell-choice").select_option(label="(empty)")
    expect(names).to_have_text([own["id"] for own in client.subjects(column="site", cell="")])
    page.get_by_label("Kept column").select_option("")
    expect(names).to_have_count(48)

    # By keyboard: to the last case of this page, and on to the first of the next.
    names.nth(46).locator("xpath=ancestor::a").focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#subject")).to_be_focused()
    page.keyboard.press("n")
    expect(page.locator("#subject")).to_have_text(subjects[48]["id"])
    files = study.files(study.rows[subjects[48]["id"]]["file"])
    page.get_by_label(study.script, exact=True).press("ArrowDown")
    page.get_by_label("size", exact=True).fill("25")
    page.keyboard.press("Enter")

    def shows(files, corrections):
        p = cbmtune.predict(model, files, corrections).probabilities[study.classes[1]]
        expect(page.locator(".gauge b")).to_have_text(f"{p:.1%}")
        expect(page.locator("tr.corrected")).to_have_count(len(corrections))

    shows(files, {study.script: "no", "size": "25"})
    with page.expect_request(lambda asked: "views/1" in asked.url and "map=" not in asked.url):
        page.get_by_role("button", name="View 2").tap()
    page.get_by_role("button", name="size higher").tap()
    expect(page.locator("#caption")).to_contain_text("size: higher")
    assert is_plain_and_fits()
    page.keyboard.press("Escape")
    expect(page.locator(".card:focus")).to_contain_text("corrected")
    page.keyboard.press("Enter")
    expect(page.locator("#subject")).to_be_focused()
    page.reload()
    shows(files, {study.script: "no", "size": "25"})
    with page.expect_download() as download:
        page.get_by_role("button", name="Export corrections").tap()
    rows = csv.DictReader(io.StringIO(download.value.path().read_text()))
    assert {row["concept"]: row["corrected"] for row in rows} == {
        study.script: "no",
        "size": "25.0",
    }
    page.get_by_role("button", name="Take back all").tap()
    shows(files, {})

    new = [(f"<u>{f.name}", base64.b64encode(f.read_bytes()).decode()) for f in study.files(70)]
    page.evaluate(DROP, new)
    expect(page.locator("#subject")).to_have_text("<u>70_1.png; <u>70_2.png")
    shows(study.files(70), {})
    assert is_plain_and_fits() and complaints == []

    page.evaluate(DROP, new[:1])
    expect(page.locator("#refusal")).to_contain_text("Give them all")
    page.keyboard.press("Escape")
    client.server.close()
    page.get_by_label("shape", exact=True).select_option("flat")
    expect(page.get_by_role("alert")).to_contain_text("The correction was not saved")
    expect(page.get_by_label("shape", exact=True)).to_have_value("")


def test_clinical_variables_are_among_the_reasons_and_asked_for(
    clinical_model, local, serve, page, tmp_path
):
    held_out = serve(local.out)
    for subject in held_out.subjects()[:5]:
        answer = held_out.get(f"cases/{subject['key']}")["answer"]
        assert answer["probabilities"]["1"] == pytest.approx(subject["probability"], abs=1e-4)

    client, image = serve(clinical_model), tmp_path / "1.png"
    expected = cbmtune.predict(clinical_model, [image], inputs={"age": 75, "site": None})
    file = ("image", "1.png", image.read_bytes())
    status, answer = client.post("predict", file, ("inputs", None, b'{"age": 75, "site": null}'))
    assert (status, answer["contributions"]) == (200, pytest.approx(expected.contributions))
    assert "also reads age, site" in client.post("predict", file)[1]["error"]

    page.goto(client.server.link)
    expect(page.locator(".card").first).to_be_visible()
    page.evaluate(DROP, [["1.png", base64.b64encode(image.read_bytes()).decode()]])
    page.get_by_label("age", exact=True).fill("750")
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#refusal")).to_contain_text("Check its unit")
    page.get_by_label("age", exact=True).fill("75")
    page.get_by_role("button", name="Predict").click()
    cells = ["75", f"{expected.contributions['age']:+.2f}", "Not known", "+0.00"]
    expect(page.locator("#inputs td")).to_have_text(cells)


def test_named_views_and_embeddings(train_paired, embedded, embedding_model, serve, page, tmp_path):
    errors = []
    page.on("pageerror", errors.append)
    page.goto(serve(train_paired(model="ridge")).server.link)
    page.locator("#new").click()
    page.get_by_label("Its photo images").set_input_files(tmp_path / "paired/0_photo.png")
    page.locator("#send").click()
    expect(page.locator("#caption")).to_contain_text("View 1 of 1 (photo)")

    page.goto(serve(embedding_model).server.link)
    page.locator(".card").first.click()
    expect(page.locator("#caption")).to_contain_text("no image and no map")
    page.locator("#rows select").select_option("yes")
    expect(page.locator("#saved")).to_have_text("Saved")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert not errors
