from trainmon.cli.main import main

main()
