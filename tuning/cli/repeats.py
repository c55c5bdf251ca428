"""Refusing an option that is given twice, of which click would silently keep the last."""

from collections import Counter
from collections.abc import Sequence

import click

from cbmtune.cluster.errors import UserError


def refuse_repeats(command: click.Command, arguments: Sequence[str]) -> None:
    """Check the arguments of a command, and those of any command below it that they name."""
    context = click.Context(command, resilient_parsing=True, **command.context_settings)
    _, rest, used = command.make_parser(context).parse_args(list(arguments))
    for option, times in Counter(used).items():
        if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.count):
            name = " or ".join([max(option.opts, key=len), *option.secondary_opts])
            raise UserError(f"{name} is given {times} times, and takes one value. Give it once.")
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        refuse_repeats(command.commands[rest[0]], rest[1:])
