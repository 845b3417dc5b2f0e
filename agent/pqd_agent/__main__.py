from pqd_agent.cli import main

main()
