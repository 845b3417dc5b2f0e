from pqd_coordinator.cli import main

main()
