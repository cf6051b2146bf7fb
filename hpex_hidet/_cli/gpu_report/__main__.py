import signal
import sys
from pathlib import Path

from hpex_hidet._cli.gpu_report.runner import write_report

try:
    sys.exit(write_report(Path(sys.argv[1])))
except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)
