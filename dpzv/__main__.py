from dpzv.cli import main

main()
