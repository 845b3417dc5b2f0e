"""Training. Sites and the coordinator use only the modules that import no torch; see `backends`."""
