from workshed.cli.main import main

main()
