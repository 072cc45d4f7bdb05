from kernelopt.cli.main import main

main()
