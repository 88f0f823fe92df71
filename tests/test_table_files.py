"""Tables as files: what a reader of each format gets back is what was written."""

import csv
import html
import re
import shutil
import subprocess

import markdown
import pytest
from markdown_it import MarkdownIt

from sb3_ext.cli.table_files import write_tables
from sb3_ext.cli.tables import Interval, Share, Table

LABELS = [
    "dual_ppo",
    "_a_ *b* `c` ~~d~~",
    "a|b \\ [c](d) <b>e</b> &amp;",
    "[1] 50% $x^2$ #3 {y} ~ --z",
    "* λ=0.9 \\input{x}",
    "=1+1",
    '-2, "q"',
]
TABLE = Table.of_records(
    "summary",
    "Return of *x*",
    [
        {"variant": label, "score": -1234.56789, "range": Interval(-2e-7, 3.0), "none": None, "rate": Share(0.995)}
        for label in LABELS
    ],
)
OTHER = Table("runs", "Runs", ["steps", "seeds"], [[100_000, [1.0, -2.5]]])


def test_a_csv_has_all_digits_and_no_formula(tmp_path):
    assert write_tables([TABLE, OTHER], tmp_path / "t.csv") == [tmp_path / "t.csv", tmp_path / "t-runs.csv"]
    header, *rows = csv.reader((tmp_path / "t.csv").read_text(encoding="utf-8").splitlines())
    assert header == ["variant", "score", "range low", "range high", "rate"]
    assert [row[0] for row in rows] == [*LABELS[:-2], "'=1+1", '\'-2, "q"']
    assert list(map(float, rows[0][1:])) == [-1234.56789, -2e-7, 3, 0.995]
    assert (tmp_path / "t-runs.csv").read_text().splitlines() == ["steps,seeds 1,seeds 2", "100000,1.0,-2.5"]


@pytest.mark.parametrize(
    "render", [MarkdownIt().enable(["table", "strikethrough"]).render, markdown.Markdown(extensions=["tables"]).convert]
)
def test_markdown_renders_each_label_as_it_was_given(render, tmp_path):
    (path,) = write_tables([TABLE, OTHER], tmp_path / "t.md")
    page = render(path.read_text(encoding="utf-8"))
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    expected = [cell for label in LABELS for cell in (label, "-1,235", "-2e-07 to 3", "99.5%")]
    assert cells == [*expected, "100,000", "1; -2.5"]
    assert "<p>Return of *x*</p>" in page


def test_latex_escapes_labels_and_sets_numbers_as_maths(tmp_path):
    write_tables([TABLE], tmp_path / "t.tex")
    rows = [line.split(" & ") for line in (tmp_path / "t.tex").read_text().splitlines() if line.endswith(r"\\")]
    assert {len(row) for row in rows} == {4}
    assert rows[1] == [r"dual\_ppo", "$-1{,}235$", r"{[}$-2 \times 10^{-7}$, $3$]", r"$99.5\%$ \\"]
    assert rows[4][0] == r"{[}1{]} 50\% \$x\textasciicircum{}2\$ \#3 \{y\} \textasciitilde{} -{}-z"
    assert rows[5][0] == r"{*} $\lambda$=0.9 \textbackslash{}input\{x\}"


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    write_tables([TABLE, OTHER], tmp_path / "t.tex")
    body = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\par\input{t-runs}\end{document}"
    (tmp_path / "paper.tex").write_text(body)
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stdout
