"""The sources of a running site: one module for each kind of `--source`, listed in `registry.SCHEMES`."""
