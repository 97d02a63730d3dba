from embserve.cli.main import main

main()
