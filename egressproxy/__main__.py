from egressproxy.cli import main

main()
