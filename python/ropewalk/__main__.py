import sys

from ropewalk._cli import main

sys.exit(main())
