from aro_cluster.cli import main

main(prog_name="aro")
