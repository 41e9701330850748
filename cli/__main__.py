from prefixflow.cli import main

main()
