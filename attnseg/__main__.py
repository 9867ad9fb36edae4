from attnseg.cli.main import launch

launch()
