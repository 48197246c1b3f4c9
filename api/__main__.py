import sys

from epigemm.cli import main

sys.exit(main())
