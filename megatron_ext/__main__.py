from megatron_ext.cli.main import main

main()
