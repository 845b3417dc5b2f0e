from pqd_lab.cli import main

main()
