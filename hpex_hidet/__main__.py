import sys

from hpex_hidet._cli import main

sys.exit(main())
