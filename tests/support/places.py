from pathlib import Path

SUPPORT = Path(__file__).parent
STORED, ROOT = SUPPORT.with_name("stored"), SUPPORT.parents[1]
