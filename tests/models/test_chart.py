"""The page of a comparison, in a real browser."""

import shutil

import pytest
from models.toy import cnn, normal
from models.verbs import compare, quantize
from playwright.sync_api import sync_playwright

from ensue.report.model_chart import chart

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_bars_reach_their_values_on_the_axis_and_the_page_fits_a_phone(tmp_path):
    model, x = cnn(tmp_path / "m.tflite"), normal(8, 8, 8, 3)
    found = compare(model, quantize(model, x), x)
    first = found["layers"][0]
    first.update(name="a/very/long/name" * 9, snr_db=20, mse=1e-3)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for width, columns in ((1366, 4), (360, 1)):
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
            page.set_content(chart(found, "two models"))
            assert page.locator("thead .figure:visible").count() == columns
            for key, label in (("snr_db", "20"), ("mse", "1e-3")):
                if columns == 1:
                    page.check(f"#{key}")
                bar = page.locator(f"#t{first['index']} .{key} .bar").bounding_box()
                tick = page.locator(f"thead .{key}").get_by_text(label, exact=True).bounding_box()
                assert bar["x"] + bar["width"] == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)
                assert page.evaluate("document.documentElement.scrollWidth") == width
