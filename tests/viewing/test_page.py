import dataclasses
import shutil

import numpy as np
import pytest
import viser

from rigidformer_jax.errors import InputError
from rigidformer_jax.viewing import page
from rigidformer_jax.viewing.page import write_page
from tests.viewing.browser import HEIGHT, WIDTH, open_tab, wait_for
from tests.viewing.clips import kinds, messages, small_clip, where

TITLE = "</title></script><b id='bold'>é & 箱</b>"
TIME = "Number(document.querySelector('[role=slider]')?.getAttribute('aria-valuenow') ?? NaN)"
FRAME = "document.getElementById('frame').textContent"
BOX = "document.querySelector('{}')?.getBoundingClientRect().toJSON()"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_in_a_browser(tmp_path):
    path = tmp_path / "rollout.html"
    write_page(path, dataclasses.replace(small_clip(TITLE, frames=120, true_frames=120), frame_step=5))
    with open_tab(shutil.which("chromium"), tmp_path / "profile") as tab:
        tab.call("Page.navigate", url=path.as_uri())
        wait_for(lambda: tab.evaluate(f"{TIME} > 0"))  # It plays by itself.

        def frame():
            time, shown = tab.evaluate(f"[{TIME}, {FRAME}]")
            assert shown == f"frame {5 * min(int(12 * time + 1e-9), 119)} of 595"
            return int(shown.split()[1])

        first = frame()
        wait_for(lambda: frame() != first)

        notice = wait_for(lambda: tab.evaluate(BOX.format(".mantine-Notification-root")))
        assert notice["top"] > max(tab.evaluate(BOX.format("#caption"))["bottom"], HEIGHT / 2)

        def cubes():
            """Where the true and the predicted cube are, once all four bodies are drawn."""
            tab.evaluate("document.querySelectorAll('.mantine-Notification-root').forEach(note => note.remove())")
            halves = np.split(tab.screenshot()[: HEIGHT - 50], 2, axis=1)  # The slider is blue too.
            found = [where(half, body) for body in (0, 1) for half in halves]
            return [] if any(each is None for each in found) else found[:2]

        def scrub(share):
            tab.click(".mantine-Slider-track", share)
            wait_for(lambda: abs(tab.evaluate(TIME) - 10 * share) < 0.3)
            assert abs(frame() - 600 * share) < 25

        scrub(0.97)
        wait_for(lambda: (found := cubes()) and found[0][0] > found[1][0] + 20)  # The truth, on the left, has fallen.
        scrub(0.02)
        before = wait_for(lambda: (found := cubes()) and abs(found[0][0] - found[1][0]) < 5 and found)
        tab.drag((WIDTH / 2, HEIGHT / 2), (WIDTH / 2 + 25, HEIGHT / 2))
        wait_for(lambda: (found := cubes()) and np.abs(found[0] - before[0]).max() > 10)

        assert tab.evaluate("[document.title, document.querySelector('#caption h1').textContent]") == [TITLE, TITLE]
        assert tab.evaluate("document.getElementById('bold') === null")
        events = [(event["method"], event["params"]) for event in tab.events]
    urls = {params["request"]["url"] for method, params in events if method == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith(("data:", "blob:"))} == {path.as_uri()}
    assert not [params for method, params in events if method.endswith(("exceptionThrown", "webSocketCreated"))]
    assert not [params for method, params in events if params.get("step", {}).get("level") == "error"]


def test_the_truth_over_the_prediction_is_a_ghost_that_leaves_when_it_ends(tmp_path):
    write_page(tmp_path / "page.html", small_clip(true_frames=3), "over")
    recorded = messages(tmp_path / "page.html")
    made = {each["name"]: each["props"] for _, each in recorded if "props" in each}
    assert made["/truth/body 0"]["opacity"] < 1 and made["/prediction/body 0"]["opacity"] is None
    assert [name for name in made if name.endswith("floor")] == ["/prediction/floor"]
    assert kinds(tmp_path / "page.html", "truth") == ["MeshMessage", "PointCloudMessage"]
    hidden = {each["name"]: time for time, each in recorded if each.get("visible") is False}
    assert hidden == pytest.approx({"/WorldAxes": 0, "/truth/body 0": 3 / 12, "/truth/body 1": 3 / 12})


def test_a_long_clip_is_thinned_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_MOST_POSES", 20)
    write_page(tmp_path / "page.html", small_clip(frames=13, true_frames=13))
    assert "One frame in 3 is shown" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "(time * 4.0 + 1e-9) * 3, 12)" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert sorted({round(12 * time) for time, _ in messages(tmp_path / "page.html")}) == [0, 3, 6, 9, 12]


@pytest.mark.parametrize("has_truth", [True, False])
@pytest.mark.parametrize(
    ("place", "words"),
    [
        ((1e6, 0, 1), "up to 1e+06 m away"),
        ((0, 0, -3), "under the floor"),
        ((np.nan,) * 3, "at positions that are not finite"),
    ],
)
def test_a_prediction_that_leaves_is_explained_and_does_not_shrink_the_rest(tmp_path, has_truth, place, words):
    clip = small_clip() if has_truth else dataclasses.replace(small_clip(), truth=None)
    assert not clip.is_hidden.any()
    positions = clip.prediction.positions.copy()
    positions[3:, 0] = place
    lost = dataclasses.replace(clip, prediction=clip.prediction._replace(positions=positions))
    write_page(tmp_path / "page.html", lost)
    expected = f"<p>Guess leaves the picture at frame 3. At frame 4: 1 of 2 bodies out of view, {words}.</p>"
    assert expected in (tmp_path / "page.html").read_text(encoding="utf-8")
    np.testing.assert_array_equal(lost.bounds, clip.bounds)


def test_the_server_is_local_and_silent(tmp_path, monkeypatch, capsys):
    servers, real = [], viser.ViserServer
    monkeypatch.setattr(viser, "ViserServer", lambda **options: servers.append(real(**options)) or servers[-1])
    write_page(tmp_path / "page.html", small_clip())
    assert [server.get_host() for server in servers] == ["127.0.0.1"]
    assert capsys.readouterr().out == ""


def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_page(tmp_path / "page.html", small_clip())
    with pytest.raises(InputError, match="'beside' or 'over'"):
        write_page(tmp_path / "other.html", small_clip(), "under")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
