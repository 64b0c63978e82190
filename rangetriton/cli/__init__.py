"""The `rangetriton` command. Nothing heavy is imported until a command runs, so `--help` is quick."""

import sys


def main() -> None:
    from rangetriton.cli.commands import app

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every locale has – and ≥
    app(prog_name="rangetriton", windows_expand_args=False)
