import shlex

import click
import pytest

from cbmtune.tuning.cli.main import cli, main
from cbmtune.tuning.cli.repeats import refuse_repeats


def options(command=cli, path=()):
    for option in command.params:
        if path and isinstance(option, click.Option):
            yield pytest.param(path, option, id=" ".join([*path, option.opts[0]]))
    for name, below in getattr(command, "commands", {}).items():
        yield from options(below, (*path, name))


@pytest.mark.parametrize(("path", "option"), list(options()))
def test_only_an_option_that_collects_values_may_be_repeated(path, option):
    once = [option.opts[0], *(() if option.is_flag else ["1"] * option.nargs)]
    refuse_repeats(cli, [*path, *once * (1 + option.multiple)])
    if not option.multiple:
        with pytest.raises(ValueError, match="is given 2 times"):
            refuse_repeats(cli, [*path, *once, "word", *once])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import t.csv --out d --label=a --label b", "--label is given 2 times"),
        ("import t.csv --out d --cut --no-cut", "--cut or --no-cut is given 2 times"),
        ("import t.csv --out d --map c:a=b --map c:a=d", "--map for c:a is given twice"),
        ("import t.csv --out d --bins c=1 --bins c=2", "--bins for c is given twice"),
        ("import t.csv --out d --continuous c --categorical c", "kind of c is given twice"),
        ("inspect d --json --recipe", "Choose among"),
        ("inspect d --no-sheet --size 64", "--size has no effect"),
        ("sweep trials=1 trials=2", "trials is given twice"),
    ],
)
def test_the_command_refuses_to_pick_one(line, message):
    with pytest.raises(SystemExit, match=message):
        main(shlex.split(line))
