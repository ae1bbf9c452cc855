from kernelvet.cli import main

main()
