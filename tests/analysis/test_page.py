import base64
import contextlib
import io
import os
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import pytest

from qgrad.analysis import report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def images(self):
        return [attributes for tag, attributes in self.tags if tag == "img"]


def test_the_command_prints_the_table_and_writes_a_page_that_needs_no_other_file(cli, tmp_path):
    sweep = cli("-m", "optimizer.lr=1e30,-1,0.01", "quantizer=bf16", "model=mlp", folder="by lr").folder
    folder = (tmp_path / sweep).rename(tmp_path / "lr=a,b")
    run = cli("report", "lr=a,b")
    assert (run.status, run.err) == (0, "")
    assert [line.split()[:3] for line in run.out.splitlines()[2:5]] == [
        ["optimizer.lr=0.01", "1", "finished"],
        ["optimizer.lr=1e+30", "1", "diverged"],
        ["optimizer.lr=-1", "1", "failed"],
    ]
    page = Page(folder / "report.html")
    assert len(page.images()) == 6  # the front, the curves, and a map and exponents for each job that began
    for image in page.images():
        kind, _, content = image["src"].partition(",")
        assert (kind, base64.b64decode(content)[:4]) == ("data:image/png;base64", b"\x89PNG")
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "href" in attributes]
    assert any("lr=-1" in text and "must be" in text for text in page.texts)
    assert plt.get_fignums() == []


def test_the_table_is_ranked_by_validation_with_fragile_configs_last(add_run, tmp_path, capsys):
    def add(case, val, test, **others):
        add_run({"val/accuracy": val, "val/loss": 1.0, "test/accuracy": test}, vars__case=case, **others)

    add("lucky", 0.5, 0.99)
    add("fragile", 0.99, 0.99)
    add("fragile", None, None, seed=1, status="diverged")
    add("best", 0.7, 0.1)
    add("best", 0.9, 0.1, seed=1)
    assert report(tmp_path, tmp_path / "new" / "page.html") == tmp_path / "new" / "page.html"
    rows = capsys.readouterr().out.splitlines()[2:5]
    assert [row.split()[0] for row in rows] == ["vars.case=best", "vars.case=lucky", "vars.case=fragile"]
    assert "80.00% ± 14.14%" in rows[0]
    assert "1 finished, 1 diverged" in rows[2]


def test_the_page_is_written_although_nobody_reads_the_table(add_run, tmp_path):
    add_run({"val/loss": 1.25})
    reading, writing = os.pipe()
    os.close(reading)
    pipe = io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True)
    with pipe, contextlib.redirect_stdout(pipe), pytest.raises(BrokenPipeError):
        report(tmp_path)
    assert any("1.25" in text for text in Page(tmp_path / "report.html").texts)


def test_users_text_stays_text(add_run, tmp_path):
    text = "\"'><b onclick=x>$\\bad{&amp;}$ 日本</b>"
    figures = {"val/loss": 1.0, f"val/{text}": 1.0, "compression/orig_size": 32}
    add_run(figures, rows=[{"step": 1, "train/loss": 1.0}], sites=[{"path": text}], name=f"a={text}", saved=text)
    failed = add_run({"error": text}, "failed", name="a=1", **{f"vars__{text}": 1})
    (failed / "run.json").write_text((failed / "run.json").read_text().replace("null", '"</title><b>"'))
    page = Page(report(tmp_path))
    assert "b" not in {tag for tag, _ in page.tags}
    assert {text, f"a={text}", f"val/{text}", f"vars.{text}", "</title><b>"} <= set(page.texts)
    assert page.images()[-1]["alt"] == f"The sites of a={text}"


def test_a_page_of_runs_with_nothing_to_show_says_why(add_run, tmp_path):
    add_run({"error": "out of memory"}, "failed")
    (add_run(seed=1) / "config.yaml").write_text("")
    with pytest.warns(UserWarning, match="config.yaml is damaged"):
        page = Page(report(tmp_path))
    assert not page.images()
    assert {"out of memory", "No training step was logged."} <= set(page.texts)
    assert any(text.startswith("Warning: 1 run cannot be read") for text in page.texts)


def test_the_commands_options_and_errors(add_run, cli, tmp_path):
    first, second = (str(add_run({"val/loss": seed}, seed=seed, data__fold=seed, saved="nf4")) for seed in (1, 3))
    refused = cli("report", first, second, "--by", "saved")
    assert (refused.status, "also differ in data.fold" in refused.err) == (2, True)
    pooled = cli("report", first, second, "--by", "saved", "--over", "seed,data.fold", "-o", "pooled.html")
    assert pooled.out.splitlines()[2].split()[:4] == ["saved=nf4", "2", "finished", "2.000"]
    assert (tmp_path / "pooled.html").exists()
    for arguments, reason in [(["typo"], "typo does not exist"), ([first, "-o", "pooled.html/x"], "cannot be written")]:
        run = cli("report", *arguments)
        assert (run.status, reason in run.err) == (2, True)
