"""Runs one program, or writes it as a trace."""

import argparse
from pathlib import Path

from benchmarks.programs import describe_programs, find_program
from benchmarks.programs.csv_device import write_csv


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.programs",
        description=__doc__,
        epilog=describe_programs(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument(
        "--csv",
        type=Path,
        metavar="FILE",
        help="write a trace for `gpumem replay` instead of running; it omits empty_cache",
    )
    options = parser.parse_args()
    try:
        program = find_program(options.program)
    except ValueError as error:
        parser.error(str(error))
    print(program.description, flush=True)
    if options.csv is None:
        device, body = program.load()
        body(device())
    elif isinstance(program.body, str):
        parser.error(f"{program.name} calls PyTorch itself: record it with GPUMEM_TRACE instead")
    else:
        try:
            write_csv(program.body, options.csv)
        except OSError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
