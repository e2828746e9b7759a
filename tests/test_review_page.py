"""The live page, in a real browser."""

import json
import resource
import shutil
import sys
from pathlib import Path

import pytest
from selenium.webdriver import Keys

from tests.helpers import BLUE, RED, as_pil, scene
from tests.reviewing import Page, corrections, serving, start_browser

HOSTILE = "pears/<img src=x onerror=alert(1)><!--<script>.png"
LEFT, RIGHT = [17, 35, 68, 86], [99, 41, 138, 80]


@pytest.fixture(scope="module")
def browser():
    with start_browser() as driver:
        yield driver


@pytest.fixture
def server(detect):
    for folder in "in/pears", "in/apples":
        Path(folder).mkdir(parents=True)
    two = scene((42, 60, 26, BLUE), (118, 60, 20, RED))[0]
    as_pil(two).save(f"in/{HOSTILE}")
    as_pil(two * 0).save("in/pears/blank.png")
    as_pil(scene((60, 50, 30, RED))[0]).save("in/apples/one.png")
    assert detect("--save", "objects,mask").returncode == 0
    with serving("out") as server:
        yield server


@pytest.fixture
def page(browser, server):
    browser.switch_to.new_window()
    browser.get(server[1])
    (page := Page(browser)).until(lambda: page.text("#left") == "3 of 3 left")
    yield page
    browser.close()
    browser.switch_to.window(browser.window_handles[0])


def near(*boxes):
    return [pytest.approx(box, abs=3) for box in boxes]


def stored_boxes(name):
    return [each["box"] for each in json.loads(Path("out", name).with_suffix(".objects.json").read_text())["objects"]]


def test_a_whole_review_with_the_mouse_and_keys(page, detect):
    assert page.all(".card bdi")[0] == "pears/blank.png" and HOSTILE in page.all(".card bdi")
    page.until(lambda: page.all(".card img", "e.naturalWidth") == [440] * 3)
    page.open(HOSTILE)
    assert page.boxes() == near(LEFT, RIGHT) and not page.all("img[onerror]")
    page.mouse((118, 60), button="right")
    page.until_saved()
    assert page.boxes() == near(LEFT) == stored_boxes(HOSTILE)

    # A click that slips is still a click.
    page.keys("n")
    page.mouse((118, 60), slip=8)
    page.until_saved()
    assert corrections()[HOSTILE]["objects"][1] == {"clicks": [[118, 60]], "box": None}
    assert page.boxes() == near(LEFT, RIGHT) and len(set(page.all("#shapes g", "e.getAttribute('color')"))) == 2
    # A box goes with the clicks within it, a second box is a second object, and a drag with Shift is no box.
    page.mouse((90, 30), (150, 90))
    page.keys(Keys.UP, Keys.DELETE)
    page.mouse((10, 25), (75, 95))
    page.mouse((5, 5), (60, 60), shift=True)
    page.until_saved()
    saved = corrections()[HOSTILE]
    assert saved["objects"] == [
        {"clicks": [[118, 60]], "box": [90, 30, 151, 91]},
        {"clicks": [], "box": [10, 25, 76, 96]},
    ]

    page.browser.refresh()
    page.until_open(HOSTILE)
    assert page.boxes() == near(RIGHT, LEFT) and page.text("#verdict") == "corrected"
    page.keys("r")
    page.until_saved()
    assert not corrections() and page.boxes() == near(LEFT, RIGHT)
    for keys, expected in ((Keys.CONTROL, "z"), {HOSTILE: saved}), ("y", {}), ("z", {HOSTILE: saved}):
        page.keys(*keys)
        page.until_saved()
        assert corrections() == expected

    page.keys("a")
    page.until(lambda: page.text("#left") == "2 of 3 left")
    page.keys(Keys.ESCAPE)
    page.open("pears/blank.png")
    page.press("reject")
    page.until_saved()
    page.keys(Keys.ESCAPE)
    page.until(lambda: page.all("[data-view=grid]"))
    page.keys("s")
    assert page.all(".card bdi") == ["apples/one.png"]
    page.keys("ssssc", "c")
    assert sorted(page.all(".card .badge")) == ["accepted", "rejected"]
    page.keys("c", "A")
    assert page.text("#question").startswith("Accept 1 photo?")
    page.keys(Keys.ENTER)
    page.until(lambda: page.text("#left") == "0 of 3 left")
    assert [line["status"] for line in corrections().values()] == ["accepted", "accepted", "rejected"]
    page.press("undo")
    page.until(lambda: page.text("#left") == "1 of 3 left")
    assert detect("--save", "objects,mask").stdout.startswith("0 done, 3 up to date")
    assert not page.browser.get_log("browser")


def test_the_trackpad_and_touch_at_a_phones_width(page):
    page.open("apples/one.png")
    start = page.place(60, 50)
    page.wheel((60, 50), 0, -120)
    page.wheel((60, 50), 0, -30, control=True)
    assert page.place(60, 50) == pytest.approx(start, abs=40) and page.matrix()[0] > 8
    scale = page.matrix()[0]
    page.wheel((60, 50), 10, 10)
    assert page.matrix()[0] == scale

    page.keys("0")
    page.as_phone()
    page.until(lambda: page.matrix()[0] < 3)
    assert max(page.all("header > *, footer button", "e.getBoundingClientRect().right")) <= 375
    page.touch([(70, 60), (40, 60)], [(90, 60), (120, 60)])
    page.until(lambda: page.matrix()[0] > 6)
    before = page.matrix()
    page.touch([(80, 60), (70, 60)])
    assert page.matrix()[1] < before[1] and not corrections()
    page.touch([(70, 50)])
    page.until_saved()
    assert corrections()["apples/one.png"]["objects"][0]["clicks"][-1] == [70, 50]
    page.press("fit")
    page.press("boxTool")
    page.touch([(20, 10), (100, 90)])
    page.until_saved()
    assert corrections()["apples/one.png"]["objects"][0]["box"] == [20, 10, 101, 91]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process")
def test_a_second_tab_a_full_disk_and_a_kill_lose_nothing(page, server):
    process, address = server
    page.open(HOSTILE)
    Path("out/corrections.jsonl").write_text(json.dumps({"photo": HOSTILE, "status": "rejected"}))
    page.mouse((118, 60), button="right")
    page.until(lambda: "changed elsewhere" in page.text("#notice"))
    assert corrections() == {HOSTILE: {"status": "rejected"}} and page.text("#verdict") == "rejected"

    limit = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, limit[1]))
    page.keys("y")
    page.until(lambda: page.text("#saving") == "Not saved")
    assert "cannot write" in page.text("#problem") and corrections() == {HOSTILE: {"status": "rejected"}}
    shutil.copy(record := Path("out", HOSTILE).with_suffix(".objects.json"), "before.json")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limit)
    page.until_saved()
    assert stored_boxes(HOSTILE) == near(LEFT)

    # As if it had been killed between the correction and the outputs.
    process.kill()
    shutil.copy("before.json", record)
    page.keys("x")
    page.until(lambda: "does not answer" in page.text("#problem"))
    with serving("out") as (_, again):
        page.browser.get(again)
        page.open(HOSTILE)
        page.until_saved()
        assert again != address and page.boxes() == near(LEFT) == stored_boxes(HOSTILE)
