from gatedscan.cli import app

app(prog_name="gatedscan")
