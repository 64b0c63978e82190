from rangetriton.cli import main

main()
