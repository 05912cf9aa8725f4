"""Running the command line in this process."""

from tooltune.cli import main


def run_command(*arguments):
    """Returns on success, and raises SystemExit with the message on failure."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit:
        if exit.code:
            raise
