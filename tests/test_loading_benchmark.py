"""This benchmark writes run folders itself, so a change of their format can break it unseen."""

import pytest

from experiments.benchmarks import loading


@pytest.mark.slow
def test_its_copies_of_a_run_load(monkeypatch, capsys):
    for name, value in {"RUNS": 10, "REPEATS": 1, "SWEEPS": {"two codecs": 2}}.items():
        monkeypatch.setattr(loading, name, value)
    monkeypatch.setattr(loading, "in_fresh_process", lambda function, sweep, environment: function(sweep))
    loading.run([1])
    assert "| load_sites |" in capsys.readouterr().out
