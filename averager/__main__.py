from averager.cli import main

main()
