"""The `cbm-tune` command. Heavy imports wait inside each command, so `--help` is instant."""
