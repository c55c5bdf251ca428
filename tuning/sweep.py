"""`python tuning/sweep.py [SPEC] [key=value ...]` is `cbm-tune sweep`, from a checkout."""

if __name__ == "__main__":
    import sys
    from pathlib import Path

    # In place of this folder, whose modules would hide others of the same name.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

    from cbmtune.tuning.cli.main import main

    main(["sweep", *sys.argv[1:]])
