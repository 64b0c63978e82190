"""The `rangetriton` command. Nothing heavy is imported until a command runs, so `--help` is quick."""


def main() -> None:
    from rangetriton.cli.commands import app

    app(prog_name="rangetriton", windows_expand_args=False)
