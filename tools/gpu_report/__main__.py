import argparse
import math
import signal
import sys
from pathlib import Path

from hpex_hidet._cli.errors import UsageError
from tools.gpu_report.parts import PARTS
from tools.gpu_report.runner import USUAL_SECONDS, Request, write_report


def _request(parser: argparse.ArgumentParser) -> Request:
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--seconds", type=float, help=f"for the whole run (default on a GPU: {USUAL_SECONDS})")
    parser.add_argument("--only", default="", metavar="TEXT", help="the checks whose section or label has this text")
    parser.add_argument("--resume", action="store_true", help="keep the folder's results, and skip what passed")
    given = parser.parse_intermixed_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"PART must be one of {', '.join(PARTS)}, got {unknown[0]!r}")
    if given.seconds is not None and not 0 < given.seconds < math.inf:
        parser.error(f"--seconds must be positive and finite, got {given.seconds}")
    return Request(given.folder, given.parts or PARTS, given.seconds, given.only, given.resume)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_report", allow_abbrev=False)
    try:
        return write_report(_request(parser))
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


sys.exit(main())
