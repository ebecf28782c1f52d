"""What programs and command lines could use of the release is still there. Additions pass, and removals fail."""

import pytest
from released import interface
from released.v1.commands import MEASURED, write_table
from released.v1.files import STORED, load_json

from qgrad.run_format import with_defaults

CONFIGS = load_json("configs.json")


def test_public_names_and_signatures():
    assert interface.broken_calls(load_json("names.json"), interface.public_names()) == []


@pytest.mark.parametrize(
    ("later", "problems"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, new=0, *, more=0, c=2, **rest: 0, []),
        (lambda a, *, c=2: 0, ["f: b is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["f: b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["f: b was positional_or_keyword and is keyword_only"]),
        (lambda a, b=3, *, c=2: 0, ["f: the default of b was 1 and is 3"]),
        (lambda a, b=1, *, c=2, new: 0, ["f: new is new and has no default"]),
        (None, ["f is gone"]),
    ],
)
def test_which_changes_of_a_signature_count(later, problems):
    released = {"f": interface.parameters_of(lambda a, b=1, *, c=2: 0)}
    current = {"g": []} | ({"f": interface.parameters_of(later)} if later else {})
    assert interface.broken_calls(released, current) == problems


def test_groups_and_choices():
    assert interface.missing(load_json("choices.json"), interface.choices()) == []


def test_flags():
    assert interface.missing(load_json("flags.json"), interface.flags()) == []


@pytest.mark.parametrize("line", CONFIGS, ids=lambda line: line.partition(" ")[0] or "defaults")
def test_config_keys_stay_and_new_ones_have_a_default_for_old_runs(line):
    released, current = CONFIGS[""] | CONFIGS[line], interface.config_of(line.split())
    old, new = interface.leaves(released), interface.leaves(current)
    lost = {key: value for key, value in old.items() if value != {} and new.get(key, "gone") != value}
    assert lost == {}, f"`qgrad {line}` has lost these keys, or their defaults."

    old, new = interface.leaves(with_defaults(released)), interface.leaves(with_defaults(current))
    unknown = {key: value for key, value in new.items() if old.get(key, "unknown") != value}
    assert unknown == {}, "Old runs lack these. List each with its default in qgrad.run_format.ADDED_KEYS."


@pytest.mark.parametrize("name", MEASURED)
def test_metric_keys(cli, tmp_path, name):
    write_table(tmp_path)
    run = cli(*MEASURED[name], steps=None)
    assert run.status == 0, run.err
    assert interface.missing(load_json("metric_keys.json")[name], interface.keys_in(run.folder)) == []


def test_columns_of_the_data_frames():
    assert interface.missing(load_json("columns.json"), interface.columns_of(STORED / "runs/sweep")) == []
