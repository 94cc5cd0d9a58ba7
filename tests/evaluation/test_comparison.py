"""`compare`. `report-0.1.0` is what that version wrote for free flight on `SCENES`, without its plot."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigidformer_jax.cli.main import main
from rigidformer_jax.evaluation import comparison, plots
from rigidformer_jax.evaluation.latex import escape
from rigidformer_jax.evaluation.report import evaluate
from tests import programs
from tests.recordings import falling, snapshot

SCENES = [falling(1, frames=30), falling(2), falling(3)]
ODD = "=[/b] $\\oops{$ 5% a_b & #~^ <é> -- 箱\x1b"


@pytest.fixture(scope="module")
def report(tmp_path_factory, dataset_of):
    folder = tmp_path_factory.mktemp("compared") / "new"
    evaluate(None, dataset_of(*SCENES), folder, label="mine")
    return folder


@pytest.fixture(autouse=True)
def figures(report, tmp_path, monkeypatch):
    """Copies of the reports to work on, and the figures that would be saved."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(report, "new")
    shutil.copytree(Path(__file__).with_name("report-0.1.0"), "old")
    saved = []
    monkeypatch.setattr(plots, "_save", lambda figure, *_, **__: saved.append(figure))
    return saved


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(comparison, "write_comparison_plot", lambda *_: None)


def variant(folder, change=None, **keys):
    path = Path(shutil.copytree("new", folder), "summary.json")
    summary = json.loads(path.read_text()) | keys
    if change:
        change(summary)
    path.write_text(json.dumps(summary))
    return folder


def rows(path="out/table.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_curves_hold_every_frame_and_agree_with_the_summary():
    curve = [row for row in rows("new/curves.csv") if (row["metric"], row["stride"]) == ("rotation_rmse_deg", "1")]
    assert [(int(row["frame"]), int(row["scenes"])) for row in curve] == [(f, 3 - (f > 29)) for f in range(3, 40)]
    cell = json.loads(Path("new/summary.json").read_text())["metrics"]["1"]["39"]
    assert [float(curve[-1][key]) for key in ("mean", "ci95_low", "ci95_high")] == [
        cell[f"rotation_rmse_deg{end}"] for end in ("", "_ci95_low", "_ci95_high")
    ]


def test_an_old_report_gives_the_new_ones_numbers_and_nothing_loads_jax(tmp_path):
    program = """
import sys
from rigidformer_jax.cli.main import main
print("result:", main("compare old/summary.json new --out out".split()), "jax" in sys.modules)
"""
    printed = programs.finish(programs.start(["-c", program], cwd=tmp_path))
    assert "result: 0 False" in printed
    keys = ("stride", "frame", "scenes", "mean", "std", "q25", "q75", "ci95_low", "ci95_high")
    old, new = ([float(row[key]) for row in rows() if row["name"] == name for key in keys] for name in ("old", "mine"))
    assert len(old) == 4 * 5 * len(keys) and old == pytest.approx(new, abs=1e-6)

    cell = json.loads(Path("new/summary.json").read_text())["metrics"]["1"]["39"]
    mean, high = cell["rotation_rmse_deg"], cell["rotation_rmse_deg_ci95_high"]
    assert f"{mean:.2f}±{high - mean:.2f}" in printed
    assert rf"{mean:.2f}$\pm${high - mean:.2f} \\" in Path("out/table.tex").read_text()
    assert r"scenes & 3 & 3 & 2 \\" in Path("out/table.tex").read_text()
    assert Path("out/errors.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in (pdf := Path("out/errors.pdf").read_bytes()) and pdf.startswith(b"%PDF")


def test_names_are_unique_among_reports_of_the_same_scenes(no_plot):
    unnamed = [variant(f"{run}/report", label=None) for run in "ab"]
    reports = ["new", variant("again"), variant("c", label="mine (new)"), *unnamed, variant("short", warmup_frames=3)]
    blocks = comparison.compare(reports, "out", strides=[1])
    assert [list(block.reports) for block in blocks] == [
        ["mine (new) (new)", "mine (again)", "mine (new) (c)", "a/report", "b/report"],
        ["mine"],
    ]


def test_other_scenes_and_warmups_are_set_apart(figures, capsys):
    others = variant("other", lambda summary: summary["data"].update(sha256="f" * 64)), variant("w", warmup_frames=3)
    assert main(["compare", "new", *others, "--out", "out", "--strides", "5"]) == 0
    printed = capsys.readouterr()
    assert "set apart" in printed.err and printed.out.count("Data: ") == 3
    assert len({(row["data_sha256"], row["warmup_frames"]) for row in rows()}) == 3
    assert "hash ffffffff, 4 warm" in Path("out/table.tex").read_text()
    assert len({part.get_suptitle() for part in figures[0].subfigs}) == 3


def test_a_stride_holds_the_reports_that_have_it(no_plot):
    variant("fine", lambda summary: summary["metrics"].pop("5"), label="fine")
    lines = Path("fine/curves.csv").read_text().splitlines(keepends=True)
    Path("fine/curves.csv").write_text("".join(line for line in lines if line.split(",")[1] != "5"))
    blocks = comparison.compare(["fine", "new"], "out", frames=[39, 25])
    assert [(each.stride, list(each.reports), each.shown) for each in blocks] == [
        (1, ["fine", "mine"], [25, 39]),
        (5, ["mine"], [25]),
    ]


def test_labels_stay_text(figures, capsys):
    assert main(["compare", variant("a", label=ODD), variant("b", label="_b"), "--out", "out", "--frames", "39"]) == 0
    assert ODD.replace("\x1b", "\\x1b") in capsys.readouterr().out
    assert rows()[0]["name"] == "'" + ODD.replace("\x1b", "\\x1b")
    first, second, *_ = figures[0].legends[0].get_texts()
    assert first.get_text().startswith(ODD[:-2]) and not first.get_parse_math() and second.get_text() == "_b"
    assert r"={[}/b{]} \$\textbackslash{}oops\{\$ 5\% a\_b \& \#" in Path("out/table.tex").read_text()


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("\\{}$&#^_%~[]*<>|é"))
def test_no_special_character_reaches_latex(text):
    ours = r"\$\\[A-Za-z]+\$|\\[A-Za-z]+\{\}|\\[#$%&_{}]|\\.\{[A-Za-z]\}|\{[][*]\}|[-']\{\}|\\texttt\{\\char34\}"
    assert re.fullmatch(rf"({ours}|[A-Za-z0-9 !()+,./:;=?@])*", escape(text))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_the_table_compiles(no_plot):
    label = "".join(map(chr, [*range(0x250), *range(0x370, 0x400), *range(0x2010, 0x2030), 0x2192, 0x2264]))
    comparison.compare([variant("a", label=label), variant("b", label="[1pt]*", warmup_frames=3), "old"], "out")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{out/table}\end{document}"
    )
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"], check=True)


def edit(path, change):
    return lambda: Path(path).write_bytes(change(Path(path).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, "absent", "absent: there is no such report"),
        (None, "old/scenes.csv", "it is not a report"),
        (None, "./new/summary.json", "given twice"),
        (None, "--strides 2", "no report scores stride 2. They have 1, 5"),
        (None, "--strides 5 --frames 39", "no report scores frame 39. They have 25, 35"),
        (None, "--out old", "never overwritten"),
        (edit("new/summary.json", lambda text: text[:500]), "", "summary.json: it is damaged"),
        (edit("new/summary.json", lambda _: b"[]"), "", "summary.json: it is damaged"),
        (edit("new/summary.json", lambda _: b'{"format_version": 1}'), "", "'data' is missing"),
        (edit("new/summary.json", lambda _: b'{"format_version": 2}'), "", "version 2 is newer"),
        (edit("new/summary.json", lambda text: text.replace(b'"mine"', b"7")), "", "the label is 7"),
        (edit("new/curves.csv", lambda text: text[: text.index(b"\n", 3000)]), "", "disagrees with summary.json"),
        (edit("new/curves.csv", lambda text: text[: text.index(b"\n", 3000) + 25]), "", "a row is cut short"),
        (edit("new/curves.csv", lambda _: b"\xff"), "", "curves.csv: it is damaged"),
        (edit("old/scenes.csv", lambda text: text[: text.index(b"movi_3")]), "old", "disagrees with summary.json"),
        (lambda: os.remove("old/scenes.csv"), "old", "scenes.csv: it is missing"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(damage, arguments, message, tmp_path, capsys):
    if damage:
        damage()
    before = snapshot(tmp_path)
    assert main(["compare", "--out", "out", "new", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert snapshot(tmp_path) == before
