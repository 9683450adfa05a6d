from ensue.cli.start import main

main()
