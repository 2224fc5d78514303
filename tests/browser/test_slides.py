"""Every shipped notebook's slides, in a browser with no network."""

import nbformat
import pytest

from labkit.cli.shipped import lessons_folder
from labkit.cli.slides import SUFFIX, slides_html
from tests.browser.jupyterlab import open_browser

pytestmark = [pytest.mark.browser, pytest.mark.slow]
NOTEBOOKS = sorted(lessons_folder().glob("*.ipynb"))

# What lies outside the window or over the footer, on any slide.
STRAYS = """() => [...document.querySelectorAll('.slide')].flatMap(slide => {
    const floor = slide.querySelector('footer').getBoundingClientRect().top;
    return [...slide.querySelectorAll('.content > *, img, svg, table, pre span')].filter(part => {
        const box = part.getBoundingClientRect();
        return box.top < 0 || box.left < 0 || box.bottom > floor || box.right > innerWidth;
    }).map(part => slide.querySelector('footer').textContent + part.outerHTML.slice(0, 80));
})"""
BROKEN_WORDS = """() => [...document.querySelectorAll('.output pre, .output pre *')]
    .flatMap(element => [...element.childNodes].filter(node => node instanceof Text))
    .flatMap(text => [...text.data.matchAll(/\\w+/g)].filter(word => {
        const range = document.createRange();
        range.setStart(text, word.index);
        range.setEnd(text, word.index + word[0].length);
        return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
    }).map(word => word[0]))"""
NEARLY_EMPTY = """() => [...document.querySelectorAll('.content')]
    .filter(content => content.getBoundingClientRect().height < 200).map(content => content.textContent)"""
# Questions that end a slide, though the next starts with their code, or that have their result in view.
SPOILT_QUESTIONS = """() => [...document.querySelectorAll('.slide')].filter(slide =>
    slide.querySelector('.answer:last-child')
    && slide.nextSibling?.querySelector('.content > .code:first-child')
    || slide.querySelector('.answer:first-child')
    || (slide.style.visibility = 'visible') && [...slide.querySelectorAll('.answer ~ .output')].some(
        output => output.checkVisibility({visibilityProperty: true}))).map(slide => slide.textContent)"""


@pytest.fixture(scope="module")
def decks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for path in NOTEBOOKS:
        (folder / (path.stem + SUFFIX)).write_text(slides_html(path), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def page():
    with open_browser(None, size=(1280, 800)) as page:
        yield page


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_folds_are_closed_and_everything_is_inside_its_slide(page, decks, path):
    cells = nbformat.read(path, 4).cells
    page.goto((decks / (path.stem + SUFFIX)).as_uri())
    assert page.locator(".slide:visible").count() == 1

    folds = sum(cell.source.count("<details") for cell in cells if cell.cell_type == "markdown")
    assert page.locator(".content > details:not([open]):has(> summary + *)").count() == folds
    pictures = sum(
        "image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", ())
    )
    widths = page.eval_on_selector_all(".output > img", "all => all.map(each => each.naturalWidth)")
    assert len(widths) == pictures and all(widths)
    assert page.evaluate(STRAYS) == page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate(NEARLY_EMPTY) == page.evaluate(SPOILT_QUESTIONS) == []
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    assert page.evaluate(STRAYS) == []

    targets = page.eval_on_selector_all("[href], [src]", "all => all.map(each => each.href || each.src)")
    local = {target for target in targets if not target.startswith(("data:", "https:"))}
    assert local <= {deck.as_uri() for deck in decks.iterdir()}
    assert page.locator("[src^=http], link[href^=http]").count() == 0


def test_keys_turn_slides_and_a_reload_keeps_the_place(page, decks):
    page.goto((decks / (NOTEBOOKS[1].stem + SUFFIX)).as_uri())
    for key in ("Space", "ArrowRight", "PageDown", "ArrowLeft"):
        page.keyboard.press(key)
    page.reload()
    assert page.locator(".slide:visible footer button + span").inner_text().startswith("3 / ")


def test_the_next_key_opens_an_answer_before_it_turns_the_slide(page, decks):
    page.goto((decks / (NOTEBOOKS[1].stem + SUFFIX)).as_uri())
    page.evaluate("go(slides.findIndex(slide => slide.querySelector('.answer')))")
    page.keyboard.press("ArrowRight")
    assert page.locator(".slide:visible .answer[open]").count() == 1
