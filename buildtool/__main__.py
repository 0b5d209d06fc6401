from buildtool.cli.main import main

main()
