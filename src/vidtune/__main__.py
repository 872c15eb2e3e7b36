from vidtune.cli import main

main()
